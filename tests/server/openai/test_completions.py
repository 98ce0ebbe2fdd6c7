"""/v1/completions: prompts, echo and logprobs."""

import itertools
import json

import pytest

from harness import EXPECTED, MODEL, ROOT
from logprobs import TARGET_LIMITS, compare_logprobs

HELLO, REPEAT = EXPECTED["chats"][:2]
HELLO_TEXT = "[gMASK]<sop><|user|>Hello<|assistant|><think>"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's view of this endpoint.


def complete(server, prompt, **options):
    return server.client.completions.create(
        model="tiny", prompt=prompt, temperature=0, extra_body={"return_token_ids": True}, **options
    )


@pytest.mark.parametrize("prompt", [HELLO_TEXT, [HELLO_TEXT], HELLO["prompt_ids"], [HELLO["prompt_ids"]]])
def test_each_form_of_prompt_gets_sixteen_tokens(server, prompt):
    reply = complete(server, prompt)
    (choice,) = reply.choices
    assert reply.object == "text_completion"
    assert (choice.prompt_token_ids, choice.token_ids) == (HELLO["prompt_ids"], HELLO["output_ids"][:16])
    assert (choice.text, choice.finish_reason) == (
        "I should say what I am.</think>I am a tiny sparse-attention model,",
        "length",
    )


def test_choices_follow_the_order_of_prompts(server):
    prompts = [HELLO["prompt_ids"], REPEAT["prompt_ids"]]
    reply = complete(server, prompts, n=2, max_tokens=100)
    texts = [HELLO["text"]] * 2 + [REPEAT["text"]] * 2
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    assert reply.usage.completion_tokens == 2 * len(HELLO["output_ids"] + REPEAT["output_ids"])

    streamed = [""] * 4
    for chunk in complete(server, prompts, n=2, max_tokens=100, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


@pytest.mark.parametrize("case", EXPECTED["scored"], ids=lambda case: str(len(case["ids"])))
def test_scores_match_transformers(server, case):
    reply = complete(server, case["ids"], echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply.choices
    first, *scores = choice.logprobs.token_logprobs
    assert (first, choice.logprobs.top_logprobs[0], len(choice.logprobs.tokens)) == (None, None, len(case["ids"]))
    assert compare_logprobs(scores, case["logprobs"]).is_within(TARGET_LIMITS["bfloat16"])
    assert (choice.token_ids, choice.finish_reason, reply.usage.completion_tokens) == ([], "length", 0)


def test_scoring_as_lm_eval_does(server):
    """It drops the last entry, here an EOS, and calls a token greedy if its score equals the best alternative's."""
    context = len(REPEAT["prompt_ids"])
    greedy = REPEAT["prompt_ids"] + REPEAT["output_ids"][:-1]
    # The greedy token here is the first byte of a Greek letter. Another such byte shares its text, U+FFFD.
    byte = greedy.index(138, context)
    prompts = [greedy, [*greedy[:byte], 300], [*greedy[:byte], 139]]
    for alternatives in (1, 20):
        right, word, twin = complete(server, prompts, echo=True, logprobs=alternatives, max_tokens=1).choices
        scores, top = right.logprobs.token_logprobs, right.logprobs.top_logprobs
        assert (len(scores), right.logprobs.tokens[-1], right.finish_reason) == (len(greedy) + 1, "<|user|>", "stop")
        assert scores[context:] == [max(each.values()) for each in top[context:]]
        for wrong in word.logprobs, twin.logprobs:
            assert wrong.token_logprobs[byte] < max(wrong.top_logprobs[byte].values())
        assert word.logprobs.top_logprobs[byte][word.logprobs.tokens[byte]] == word.logprobs.token_logprobs[byte]


def test_echo_streams_as_it_comes_whole(server):
    prompt = HELLO_TEXT.replace("Hello", "Repeat: Αθήνα elk")
    (whole,) = complete(server, prompt, echo=True, logprobs=2, max_tokens=5).choices
    assert whole.text == prompt + "I will copy the words"
    for token, offset in zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True):
        assert whole.text.startswith(token, offset) or "\ufffd" in token

    parts = [chunk.choices[0] for chunk in complete(server, prompt, echo=True, logprobs=2, max_tokens=5, stream=True)]
    assert "".join(part.text for part in parts) == whole.text
    for column, values in whole.logprobs:
        assert list(itertools.chain(*(getattr(part.logprobs, column) for part in parts))) == values


def test_echo_of_ids_without_logprobs(server):
    (choice,) = complete(server, HELLO["prompt_ids"], echo=True, max_tokens=2).choices
    assert (choice.text, choice.logprobs) == (HELLO_TEXT + "I should", None)


def test_add_special_tokens(serve, tmp_path):
    tokenizer = json.loads((ROOT / MODEL / "tokenizer.json").read_text(encoding="utf-8"))
    single = [{"SpecialToken": {"id": "<sop>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<sop>": {"id": "<sop>", "ids": [1002], "tokens": ["<sop>"]}}
    tokenizer["post_processor"] = {"type": "TemplateProcessing", "single": single, "special_tokens": special}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    server = serve(MODEL, "--tokenizer", tmp_path, "--chat-template", "{{ messages[0].content }}")

    fields = {"max_tokens": 1, "return_token_ids": True}
    assert server.complete("Hello", **fields)["choices"][0]["prompt_token_ids"] == [1002, 971]
    assert server.complete("Hello", add_special_tokens=False, **fields)["choices"][0]["prompt_token_ids"] == [971]
    assert server.chat("Hello", **fields)["prompt_token_ids"] == [971]
    assert server.chat("Hello", add_special_tokens=True, **fields)["prompt_token_ids"] == [1002, 971]


def test_a_seed_of_minus_one_is_a_fresh_one(server):
    def sample(seed):
        reply = server.complete([5], seed=seed, temperature=1000, top_p=1, ignore_eos=True, return_token_ids=True)
        return reply["choices"][0]["token_ids"]

    assert sample(-1) != sample(-1)
    assert sample(-2) == sample(-2)


def test_prompt_logprobs_agree_with_echo(server):
    ids = [*HELLO["prompt_ids"], 5]
    (echoed,) = server.complete(ids, echo=True, logprobs=2, max_tokens=0, return_tokens_as_token_ids=True)["choices"]
    first, *positions = server.complete(ids, prompt_logprobs=2, max_tokens=1)["choices"][0]["prompt_logprobs"]
    assert first is None
    assert [{f"token_id:{id_}": each["logprob"] for id_, each in at.items()} for at in positions] == echoed["logprobs"][
        "top_logprobs"
    ][1:]
    unlikely, *likeliest = positions[-1].values()
    assert (unlikely["rank"], [each["rank"] for each in likeliest]) == (None, [1, 2])
    assert (likeliest[0]["decoded_token"], likeliest[0]["logprob"] > likeliest[1]["logprob"]) == ("I", True)

    chat = server.chat("Hello", prompt_logprobs=2, max_tokens=1, return_prompt_text=True)
    assert (chat["prompt_logprobs"], chat["prompt_text"]) == ([None, *positions[:-1]], HELLO_TEXT)


def test_a_prompt_is_truncated_on_either_side(server):
    def kept(**fields):
        choice = server.complete(HELLO_TEXT, echo=True, max_tokens=0, return_token_ids=True, **fields)["choices"][0]
        return choice["prompt_token_ids"], choice["text"]

    ids = HELLO["prompt_ids"]
    assert kept(truncate_prompt_tokens=2) == (ids[-2:], "<|assistant|><think>")
    assert kept(truncate_prompt_tokens=2, truncation_side="right") == (ids[:2], "[gMASK]<sop>")
    assert kept(truncate_prompt_tokens=-1) == kept(truncate_prompt_tokens=99) == (ids, HELLO_TEXT)
