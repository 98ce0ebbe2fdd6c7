"""What an operator sees of a server: its log, request ids, metrics and the small routes."""

import contextlib
import json
import re

import pytest

from harness import ENDLESS, MODEL, THREE_DRAFTS, wait_until, winnow

SECRET = "My password is swordfish"
CHAT = {"messages": [{"role": "user", "content": SECRET * 20}], "max_tokens": 5, "ignore_eos": True}
SECONDS = r"(\d+\.\d{3})s"


def post(server, path, body, request_id):
    with contextlib.closing(server.send(path, body, {"X-Request-Id": request_id})) as connection:
        return json.load(connection.getresponse())


def logged(server, pattern):
    """A request's line comes just after its reply."""
    wait_until(lambda: re.search(pattern, server.log()))
    return re.search(pattern, server.log())


def test_each_request_gets_a_line_without_its_text(serve):
    server = serve(MODEL)
    for name in ("cold", "warm"):
        prompt = post(server, "/v1/chat/completions", CHAT, name)["usage"]["prompt_tokens"]
        line = logged(server, f"POST /v1/chat/completions 200 id={name} (.*)")[1]
        cached = (prompt - 1) // 64 * 64 if name == "warm" else 0
        counts = f"finish=length prompt={prompt} cached={cached} output=5"
        times = re.fullmatch(f"{counts} queue={SECONDS} ttft={SECONDS} total={SECONDS}", line).groups()
        assert sorted(times, key=float) == list(times)
    assert cached > 0

    post(server, "/v1/chat/completions", CHAT | {"top_k": SECRET}, "bad")
    logged(server, "POST /v1/chat/completions 400 id=bad total=")
    with contextlib.closing(server.send("/v1/completions", ENDLESS | {"request_id": "gone"})):
        wait_until(lambda: server.metrics()["num_requests_running"] == 1)
    logged(server, "POST /v1/completions 499 id=gone finish=abort ")
    assert "swordfish" not in server.log()

    for code, handler, count in [(200, "chat/completions", 2), (400, "chat/completions", 1), (499, "completions", 1)]:
        labels = f'code="{code}",handler="/v1/{handler}",method="POST",status="{code // 100}xx"'
        assert server.metrics("http_")[f"requests_total{{{labels}}}"] == count
    assert server.metrics()["e2e_request_latency_seconds_count"] == 3, "the aborted one counts"


def test_a_clients_text_stays_text_in_the_log_and_out_of_the_metrics(server):
    server.complete([5], max_tokens=1, request_id="a\nb finish=stop")
    logged(server, re.escape(r' 200 id="a\nb finish=stop" finish='))
    post(server, "/v1/completions", {"prompt": [5], "max_tokens": 1}, b"caf\xe9")
    logged(server, ' 200 id="caf\ufffd" finish=')
    server.fetch("/nowhere-in-particular?key=swordfish")
    logged(server, "GET /nowhere-in-particular 404 ")
    assert "swordfish" not in server.log()
    assert b"nowhere" not in server.fetch("/metrics")[1]


@pytest.mark.parametrize(
    ("path", "body", "prefix"),
    [
        ("/v1/chat/completions", CHAT, "chatcmpl-"),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, "cmpl-"),
        ("/v1/messages", CHAT, "msg_"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, "resp_"),
    ],
)
def test_a_requests_id_carries_through(server, path, body, prefix):
    assert server.json(path, body | {"request_id": "field"})["id"] == prefix + "field"
    assert post(server, path, body | {"request_id": "field"}, "header")["id"] == prefix + "header"
    logged(server, f"POST {path} 200 id={server.json(path, body)['id'].removeprefix(prefix)} ")


def test_the_text_is_logged_on_request(serve):
    server = serve(MODEL, "--enable-log-requests", "--max-log-len", "80")
    post(server, "/v1/chat/completions", CHAT, "shown")
    assert logged(server, "Received id=shown (.*)")[1] == json.dumps(CHAT)[:80]


@pytest.mark.parametrize(
    ("flags", "paths"),
    [
        ([], ["/health", "/version", "/load"]),
        (["--disable-access-log-for-endpoints", "/health, /load"], ["/version"]),
        (["--disable-uvicorn-access-log"], []),
        (["--uvicorn-log-level", "warning"], []),
    ],
)
def test_vllms_flags_turn_the_lines_off(serve, flags, paths):
    with serve(MODEL, *flags) as server:
        for path in ("/health", "/version", "/load"):
            server.fetch(path)
    assert sorted(re.findall(r"GET (\S+) 200", server.log())) == sorted(paths)


def test_the_periodic_lines_add_up_to_the_metrics(serve):
    server = serve(MODEL, *THREE_DRAFTS, VLLM_LOG_STATS_INTERVAL="0.05")
    silent = serve(MODEL, "--disable-log-stats", VLLM_LOG_STATS_INTERVAL="0.05")
    for each in (silent, server):
        each.chat("Hello", temperature=0)
    metrics = server.metrics()

    def total(name):
        return sum(map(int, re.findall(rf"{name}: (\d+) tokens,", server.log())))

    wait_until(lambda: total("Drafted") >= metrics["spec_decode_num_draft_tokens_total"])
    assert total("Drafted") == metrics["spec_decode_num_draft_tokens_total"]
    assert total("Accepted") == metrics["spec_decode_num_accepted_tokens_total"] > 0
    logged(server, r"Avg generation throughput: [1-9][\d.]+ tokens/s, Running: . reqs, Waiting: . reqs, GPU KV cache")
    assert "throughput" not in silent.log()


def test_a_bad_interval_is_refused_by_name():
    result = winnow("serve", MODEL, "--port", "0", VLLM_LOG_STATS_INTERVAL="0")
    assert result.returncode == 1
    assert "VLLM_LOG_STATS_INTERVAL must be above 0" in result.stderr


def test_the_histograms_of_steps_and_of_the_longest_choice(serve):
    server = serve(MODEL, "--no-enable-prefix-caching")
    server.complete([5] * 100, max_tokens=1, n=2)
    metrics = server.metrics()
    assert metrics["iteration_tokens_total_sum"] == 200
    assert (metrics["request_max_num_generation_tokens_count"], metrics["request_generation_tokens_count"]) == (1, 2)


def test_every_name_that_vllms_grafana_dashboards_query(server):
    """Those of vLLM 0.36."""
    histograms = (
        "e2e_request_latency_seconds inter_token_latency_seconds iteration_tokens_total request_decode_time_seconds"
        " request_generation_tokens request_max_num_generation_tokens request_prefill_time_seconds"
        " request_prompt_tokens request_queue_time_seconds request_time_per_output_token_seconds"
        " time_to_first_token_seconds"
    )
    others = (
        "generation_tokens_total prompt_tokens_total request_success_total kv_cache_usage_perc num_requests_running"
        " num_requests_waiting"
    )
    wanted = {f"{name}_{part}" for name in histograms.split() for part in ("bucket", "count", "sum")}
    assert {name.partition("{")[0] for name in server.metrics()} >= wanted | set(others.split())


def test_the_small_routes(serve):
    server = serve(MODEL, "--served-model-name", "acme/tiny", "--max-num-seqs", "1")
    assert server.client.models.retrieve("acme/tiny").id == server.json("/v1/models/acme/tiny")["id"] == "acme/tiny"
    assert server.fetch("/v1/models/other")[0] == 404
    assert server.fetch("/ping") == server.fetch("/ping", b"") == (200, b"")

    request = {"model": "acme/tiny", "input": "Hello", "instructions": "Be brief."}
    reply = server.client.responses.create(**request, max_output_tokens=1)
    assert server.client.responses.input_tokens.count(**request).input_tokens == reply.usage.input_tokens

    server.wait_until_idle()
    assert server.json("/load") == {"server_load": 0}
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.callback(server.send("/v1/completions", ENDLESS).close)
        wait_until(lambda: server.json("/load") == {"server_load": 2})
