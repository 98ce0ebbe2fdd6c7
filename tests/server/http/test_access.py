"""Keys, CORS, and the flags that add to what the server answers."""

import http.client
import json
import re

import pytest

import anthropic
import openai
from harness import EXPECTED, MODEL, PATIENCE, ROOT, Server, winnow

HELLO = EXPECTED["chats"][0]
KEY = {"Authorization": "Bearer one"}
PAGE = {"Origin": "https://a.example"}
PREFLIGHT = PAGE | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "X-Own, content-type"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    flags = (
        '--api-key one second --allowed-origins ["https://a.example"] --allowed-methods ["POST"] --allow-credentials'
        ' --allowed-headers ["x-own"] --root-path /llm/ --enable-request-id-headers --enable-tokenizer-info-endpoint'
        " --enable-force-include-usage --enable-prompt-tokens-details --return-tokens-as-token-ids"
    )
    with Server(tmp_path_factory.mktemp("server"), MODEL, *flags.split(), VLLM_API_KEY="overridden") as running:
        yield running


def request(server, method, path, headers, body=None):
    connection = http.client.HTTPConnection(server.host, server.port, timeout=PATIENCE)
    connection.request(method, path, body and json.dumps(body), headers)
    response = connection.getresponse()
    result = response.status, response.headers, response.read()
    connection.close()
    return result


@pytest.mark.parametrize("key", ["", "Bearer ", "Bearer on", "Bearer oneone", "one", "Basic one", "Bearer overridden"])
def test_a_wrong_key_is_refused(guarded, key):
    for path in ("/v1/models", "/llm/v1/models", "/v1/unknown"):
        status, _, body = request(guarded, "GET", path, {"Authorization": key})
        assert (status, json.loads(body)) == (401, {"error": "Unauthorized"})


def test_every_route_but_the_probes_and_the_pages_files_needs_a_key(guarded):
    routes = re.findall(r'Route\{"(\w+)", "(.+?)"', (ROOT / "src/server/api.cc").read_text())
    assert len(routes) > 10
    assert {path for method, path in routes if request(guarded, method, path, {})[0] != 401} == {
        "/",
        "/web/{id}",
        "/health",
        "/ping",
        "/metrics",
    }
    for path in ("/health/../v1/models", "/metrics/", "//v1/models", "/v1/models?/health"):
        assert request(guarded, "GET", path, {})[0] == 401


def test_a_users_text_stays_text(serve):
    name = 'a"} 1\nforged{b="\\'
    server = serve(MODEL, "--served-model-name", name, "--enable-request-id-headers")
    assert r'model_name="a\"} 1\nforged{b=\"\\"}' in server.fetch("/metrics")[1].decode()

    schema = {"type": "json_schema", "style": "qwen_xml", "json_schema": {"$ref": "é\nerror forged\x1b\x9b"}}
    server.complete("a", max_tokens=1, response_format={"type": "structural_tag", "format": schema})
    assert r"é\x0aerror forged\x1b\x9b" in server.log()

    for given, answer in [
        (b"a\r\n forged: b", b"x-request-id: a forged: b\r\n"),
        (b"a\rforged: b", b"400 Bad Request"),
    ]:
        with server.socket() as connection, connection.makefile("rb") as stream:
            connection.sendall(b"GET /health HTTP/1.0\r\nX-Request-Id: " + given + b"\r\n\r\n")
            reply = stream.read()
        assert (answer in reply, re.search(rb"[\r\n]forged", reply)) == (True, None)


def test_each_client_sends_its_key_in_its_own_way(guarded):
    message = dict(model=MODEL, max_tokens=1, **HELLO["request"])
    with pytest.raises(openai.AuthenticationError):
        guarded.client.chat.completions.create(**message)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        guarded.anthropic.messages.create(**message)
    assert guarded.client.with_options(api_key="one").chat.completions.create(**message).usage.completion_tokens == 1
    assert guarded.anthropic.with_options(api_key="second").messages.create(**message).usage.output_tokens == 1
    assert "second" not in guarded.log()


def test_the_key_may_come_from_the_environment_and_leaves_two_routes_open(serve):
    server = serve(MODEL, VLLM_API_KEY="one")
    assert [request(server, "GET", "/v1/models", headers)[0] for headers in ({}, KEY)] == [401, 200]
    assert [server.fetch(path)[0] for path in ("/health", "/metrics", "/version")] == [200, 200, 401]
    assert server.fetch("/tokenize", {"prompt": "a" * 20_000_000})[0] == 401


@pytest.mark.parametrize("flags", [("--api-key", "one"), ("--allowed-origins", '["*"]')])
def test_any_page_may_ask_if_it_needs_a_key_or_the_flag_says_so(serve, flags):
    server = serve(MODEL, *flags)
    status, headers, _ = request(server, "OPTIONS", "/v1/completions", PREFLIGHT)
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, "*")
    assert headers["Access-Control-Allow-Headers"] == "X-Own, content-type"
    for body in ({"prompt": [5], "max_tokens": 1}, {"prompt": [5], "max_tokens": 1, "stream": True}, {"prompt": 5}):
        assert request(server, "POST", "/v1/completions", PAGE | KEY, body)[1]["Access-Control-Allow-Origin"] == "*"
    assert not {"access-control-allow-origin", "x-request-id"} & set(request(server, "GET", "/health", {})[1])


STRANGERS = ["a.example", "localhost.a.example", "127.0.0.1.a.example", "a.example:8000", "notlocalhost", "10.0.0.1"]
LOCALS = ["localhost:3000", "LOCALHOST", "ui.localhost", "127.0.0.1", "127.8.9.1:1", "[::1]:8000"]


def test_without_a_key_no_website_gets_in(server):
    def answer(headers, method="POST", path="/v1/completions"):
        status, reply_headers, body = request(server, method, path, headers, {"prompt": [5], "max_tokens": 1})
        return status, reply_headers["Access-Control-Allow-Origin"], re.findall(r"--allowed-\w+", body.decode())

    for origin in [*(f"https://{name}" for name in STRANGERS), "null", "", "chrome-extension://abc"]:
        for asked in (("POST", "/v1/completions"), ("POST", "/v1/messages"), ("GET", "/metrics")):
            assert answer({"Origin": origin, "Content-Type": "text/plain"}, *asked) == (
                403,
                None,
                ["--allowed-origins"],
            )
    assert answer(PREFLIGHT, "OPTIONS")[:2] == (403, None)
    for origin in [*(f"http://{name}" for name in LOCALS), server.url, "vscode-webview://1"]:
        assert answer({"Origin": origin}) == answer(PREFLIGHT | {"Origin": origin}, "OPTIONS") == (200, origin, [])
    for name in STRANGERS:  # A site that has pointed its name at 127.0.0.1.
        assert answer({"Host": name})[::2] == (403, ["--allowed-hosts"])
        assert answer({"Host": name, "Origin": f"http://{name}"})[0] == 403
    assert {answer({"Host": name})[0] for name in LOCALS} == {200}


def test_a_proxy_and_its_pages_get_in_once_they_are_named(serve, guarded):
    server = serve(MODEL, "--allowed-hosts", '["llm.example"]', "--allowed-origins", '["https://a.example"]')
    proxied = {"Host": "LLM.example:443"}
    cases = [proxied, proxied | PAGE, proxied | {"Origin": "https://llm.example:443"}, {"Host": "a.example"}]
    cases.append(proxied | {"Origin": "https://b.example"})
    assert [request(server, "GET", "/v1/models", headers)[0] for headers in cases] == [200, 200, 200, 403, 403]
    assert request(guarded, "GET", "/v1/models", KEY | proxied)[0] == 200


@pytest.mark.parametrize(
    "contents",
    [
        "# A comment\rapi-key: one\r",
        "---\napi-key: one\n...\n",
        "api-key: ['#other', one]\n---\n",
        "api-key: ['[]', one]",
    ],
)
def test_a_key_in_a_config_file_takes_effect(serve, tmp_path, contents):
    (tmp_path / "serve.yaml").write_bytes(contents.encode())
    server = serve(MODEL, "--config", tmp_path / "serve.yaml")
    assert [request(server, "GET", "/v1/models", headers)[0] for headers in ({}, KEY)] == [401, 200]


@pytest.mark.parametrize("key", ["[]", "{}", "[a,b]"])
def test_a_key_may_look_like_a_list(serve, key):
    server = serve(MODEL, "--api-key", key)
    statuses = [request(server, "GET", "/v1/models", {"x-api-key": each})[0] for each in ("", "a", key)]
    assert statuses == [401, 401, 200]


@pytest.mark.parametrize(("key", "cause"), [("", "must not be empty"), ("one\r", "line end")])
def test_a_variable_that_holds_no_usable_key_is_refused(key, cause):
    result = winnow("serve", "missing", "--port", "0", VLLM_API_KEY=key)
    assert (result.returncode, "VLLM_API_KEY" in result.stderr, cause in result.stderr) == (1, True, True)


def test_only_listed_pages_may_ask_and_their_preflight_needs_no_key(guarded):
    status, headers, _ = request(guarded, "OPTIONS", "/v1/completions", PREFLIGHT)
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE["Origin"])
    assert (headers["Access-Control-Allow-Credentials"], headers["Vary"]) == ("true", "Origin")
    for name in PREFLIGHT:
        status, headers, _ = request(guarded, "OPTIONS", "/v1/completions", PREFLIGHT | {name: "other"})
        assert (status, headers["Access-Control-Allow-Origin"]) == (400, None)
    assert request(guarded, "GET", "/health", {"Origin": "https://b.example"})[1]["Access-Control-Allow-Origin"] is None


def test_root_path_and_request_ids(guarded):
    status, headers, _ = request(guarded, "GET", "/llm/v1/models", KEY | {"X-Request-Id": "mine"})
    assert (status, headers["X-Request-Id"]) == (200, "mine")
    assert len({request(guarded, "GET", "/health", {})[1]["X-Request-Id"] for _ in range(2)}) == 2
    assert request(guarded, "GET", "/llmhealth", KEY)[0] == 404


def test_tokenizer_info_is_behind_its_flag(guarded, server):
    assert json.loads(request(guarded, "GET", "/tokenizer_info", KEY)[2])["eos_token"] == "<|endoftext|>"
    assert server.fetch("/tokenizer_info")[0] == 404


@pytest.mark.filterwarnings("ignore:deprecated")  # The client's view of this endpoint.
def test_flags_that_add_to_a_reply(guarded):
    completions = guarded.client.with_options(api_key="one").completions
    chunks = list(completions.create(model=MODEL, prompt=[7, 8], max_tokens=1, logprobs=0, stream=True, temperature=0))
    assert [(chunk.usage.completion_tokens, len(chunk.choices)) for chunk in chunks] == [(1, 1), (1, 0)]
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 0
    assert chunks[0].choices[0].logprobs.tokens[0].startswith("token_id:")
