"""Whatever winnow or a stock client once put in a conversation is accepted when it comes back."""

import json

import pytest

from harness import MODEL, ROOT, Server, showing_template

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
GLM_TEMPLATE = ROOT.parent / "shared/data/chat-templates/glm-5.2.jinja"
PNG = {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}


def left_out(medium):
    return f"[This {medium} was left out, since the model reads only text.]"


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(value):
    return {"type": "text", "text": value}


@pytest.fixture(scope="module")
def showing(tmp_path_factory):
    template = showing_template(ROOT / MODEL / "chat_template.jinja")
    with Server(tmp_path_factory.mktemp("server"), MODEL, "--chat-template", template) as running:
        yield running


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    if not GLM_TEMPLATE.exists():
        pytest.skip("needs GLM-5.2's chat template")
    with Server(tmp_path_factory.mktemp("server"), MODEL, "--chat-template", GLM_TEMPLATE) as running:
        yield running


def prompt(server, path, history, **fields):
    """The request must also be answered."""
    request = (
        {"input": history, "max_output_tokens": 1} if path == RESPONSES else {"messages": history, "max_tokens": 1}
    )
    server.json(path, request | fields)
    shown = server.shown_prompt(path, request | fields)
    return shown.removeprefix("[gMASK]<sop>").removesuffix("<|assistant|><think>")


IMAGES = [
    (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}),
    (MESSAGES, {"type": "image", "source": PNG}),
    (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="}),
]


@pytest.mark.parametrize(
    ("path", "part", "shown"),
    [
        *((path, part, left_out("image")) for path, part in IMAGES),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, left_out("audio")),
        (CHAT, {"type": "file", "file": {"file_id": "a"}}, left_out("file")),
        (CHAT, {"type": "input_text", "text": "Hi"}, "Hi"),
        (CHAT, {"type": "refusal", "refusal": "No"}, "No"),
        (RESPONSES, {"type": "input_file", "file_data": ""}, left_out("file")),
        (MESSAGES, {"type": "document", "title": "a.pdf", "source": PNG}, f"a.pdf\n{left_out('file')}"),
        (MESSAGES, {"type": "document", "source": {"type": "text", "data": "Plain"}}, "Plain"),
        (MESSAGES, {"type": "document", "source": {"type": "content", "content": [text("a"), text("b")]}}, "a\nb"),
        (MESSAGES, {"type": "search_result", "title": "T", "source": "S", "content": [text("a")]}, "T\nS\na"),
        (MESSAGES, {"type": "compaction", "content": "So far"}, "So far"),
        *((path, text("9:15 \ud83d|\ude00|😀|\\ud83d"), None) for path in (CHAT, MESSAGES, RESPONSES)),
    ],
)
def test_each_kind_of_part_becomes_text(showing, path, part, shown):
    if shown is None:  # shown_prompt drops U+FFFD, but the count of tokens does not.
        mended = text("9:15 \ufffd|\ufffd|😀|\\ud83d")
        counts = [showing.json("/tokenize", {"messages": [user(each)]})["tokens"] for each in (part, mended)]
        assert counts[0] == counts[1]
        shown = "9:15 ||😀|\\ud83d"
    assert prompt(showing, path, [user(part)]) == f"<|user|>{shown}"


def test_an_image_in_a_result_gets_the_templates_own_stand_in(glm):
    (_, chats), (_, anthropics), (_, openais) = IMAGES
    chat = glm.chat([{"role": "tool", "content": [chats]}], max_tokens=1, return_prompt_text=True)
    assert "<tool_response><reminder>You are unable to process this image" in chat["prompt_text"]
    result = user({"type": "tool_result", "tool_use_id": "a", "content": [anthropics]})
    output = {"type": "function_call_output", "call_id": "a", "output": [openais]}
    assert (
        chat["usage"]["prompt_tokens"]
        == glm.json(MESSAGES + "/count_tokens", {"messages": [result]})["input_tokens"]
        == glm.json(RESPONSES, {"input": [output], "max_output_tokens": 1})["usage"]["input_tokens"]
    )


@pytest.mark.parametrize("arguments", ['{"city": "Oslo", "days": ', "[]", "[" * 10**5, [1], None], ids=range(5))
def test_arguments_that_are_no_object_become_none(showing, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    for path, turn in (
        (CHAT, {"role": "assistant", "tool_calls": [call]}),
        (
            MESSAGES,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": arguments}]},
        ),
        (RESPONSES, {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}),
    ):
        assert prompt(showing, path, [turn]) == "<|assistant|><think></think><tool_call>f</tool_call>"


def test_a_thinking_part_in_chat_is_that_turns_reasoning(showing):
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Greet back."}, text("Hello.")]}
    assert prompt(showing, CHAT, [turn]) == "<|assistant|><think>Greet back.</think>Hello."


def test_a_conversation_that_began_at_anthropic(showing):
    searched = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "elk"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": []},
        {"type": "fallback", "to": {"model": "other"}},
        text("Found."),
    ]
    history = [
        {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": searched},
        user(text("Hi")),
        {"role": "system", "content": "Here.", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    shown = showing.shown_prompt(MESSAGES, {"messages": history, "max_tokens": 1})
    assert shown.startswith("[gMASK]<sop><|assistant|><think></think>Found.<|user|>Hi<|system|>Here.<|assistant|>")
    showing.json(MESSAGES, {"messages": history, "max_tokens": 1, "thinking": {"type": "between_tools"}})


def test_tools_may_be_added_and_removed_on_the_way(showing):
    def offered(*changes):
        blocks = [{"type": f"tool_{kind}", "tool": tool} for kind, tool in changes]
        history = [user(text("Hi")), {"role": "system", "content": blocks}]
        shown = prompt(showing, MESSAGES, history, tools=[CLOCK | {"defer_loading": True}])
        tools = [json.loads(line) for line in shown.partition("<|user|>")[0].splitlines()[1:]]
        return [tool["name"] + "?" * tool.get("defer_loading", False) for tool in tools]

    clock = {"type": "tool_reference", "name": "clock"}
    assert offered() == ["clock?"]
    assert offered(("addition", clock)) == offered(("removal", clock), ("addition", clock)) == ["clock"]
    bell = {"type": "tool_definition", "definition": CLOCK | {"name": "bell"}}
    assert offered(("addition", bell), ("removal", clock)) == ["bell"]


def test_keeping_all_thinking_keeps_the_prefix(glm):
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, text("A")]}

    def count(**fields):
        return glm.json(MESSAGES + "/count_tokens", {"messages": [user(text("Q")), thought, user(text("R"))], **fields})

    assert count() != count(chat_template_kwargs={"clear_thinking": False})
    for keep in ("all", {"type": "all"}):
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        assert count(context_management=edits) == count(chat_template_kwargs={"clear_thinking": False})


@pytest.mark.filterwarnings("ignore")
def test_anthropics_thread_falls_back_on_the_whole_conversation(server):
    thread = server.anthropic.beta.messages.thread(
        model="tiny", max_tokens=100, unsupported_request_behavior="continue_unthreaded"
    )
    first, second = (thread.send(user(text("Hello"))).usage for _ in range(2))
    assert second.input_tokens + second.cache_read_input_tokens > 2 * first.input_tokens


def test_the_other_items_of_responses(showing):
    found = [{"type": "namespace", "name": "clock", "tools": [{"type": "function", "name": "now"}]}]
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "bell"}]},
        {"type": "compaction", "encrypted_content": "gAAAAB"},
        {
            "type": "agent_message",
            "author": "/root",
            "content": [{"type": "encrypted_content", "encrypted_content": "Go"}],
        },
        {"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search", "query": "elk"}},
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"query": "clock"}},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": found},
        {"type": "shell_call", "call_id": "b", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "b", "output": [{"stdout": "a"}]},
    ]
    assert prompt(showing, RESPONSES, history) == (
        '<|system|>Tools:\n{"name": "bell"}\n{"name": "clock__now"}'
        "<|system|>[The earlier conversation was left out.]<|user|>Go<|assistant|><think></think>"
        "<tool_call>tool_search<arg_key>query</arg_key><arg_value>clock</arg_value></tool_call>"
        "<|observation|><tool_response>Tools found: clock__now</tool_response><|assistant|><think></think>"
        '<tool_call>shell<arg_key>commands</arg_key><arg_value>["ls"]</arg_value></tool_call>'
        '<|observation|><tool_response>[{"stdout":"a"}]</tool_response>'
    )


def test_the_model_may_search_the_clients_tools(server):
    parameters = {"type": "object", "properties": {"query": {"const": "clock"}}, "required": ["query"]}
    tools = [{"type": "tool_search", "execution": "client", "parameters": parameters}]
    response = server.client.responses.create(
        model="tiny", input="Hello", tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0
    )
    call = response.output[-1]
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "clock"})
