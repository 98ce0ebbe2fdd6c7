"""Connections, hang-ups and the routes that describe the server."""

import http.client
import json

import pytest

from harness import ENDLESS, EXPECTED, MODEL, events, wait_until, winnow

HELLO = EXPECTED["chats"][0]
SHORT = {"prompt": HELLO["prompt_ids"], "temperature": 0, "max_tokens": 3}
ABORTS = 'request_success_total{finished_reason="abort"}'


def head(body, *headers, version="1.1"):
    lines = [f"POST /v1/completions HTTP/{version}", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def growth(before, after):
    return {name: value - before[name] for name, value in after.items()}


def test_models_health_and_version(server):
    (model,) = server.client.models.list().data
    assert (model.id, model.root, model.max_model_len) == ("tiny", MODEL, 32768)
    assert server.fetch("/health?probe=1") == (200, b"")
    assert winnow("--version").stdout.split()[:2] == ["winnow", server.json("/version")["version"]]


def test_one_connection_carries_streams_errors_and_plain_replies(server):
    connection = server.send("/v1/completions", SHORT | {"stream": True})
    first_socket = connection.sock
    assert "".join(chunk["choices"][0]["text"] for chunk in events(connection.getresponse())) == "I should say"
    for method, path, body, status in [
        ("POST", "/v1/completions", "{", 400),
        ("HEAD", "/version", None, 200),
        ("POST", "/v1/completions", iter([b'{"prompt":', b'"chunked"}']), 200),
        ("GET", "/health", None, 200),
    ]:
        connection.request(method, path, body)
        response = connection.getresponse()
        response.read()
        assert (response.status, connection.sock) == (status, first_socket)
    connection.close()


def test_a_request_sent_early_is_not_a_hang_up(server):
    first, second = (json.dumps(body).encode() for body in (ENDLESS | {"max_tokens": 300, "stream": True}, SHORT))
    with server.socket() as connection:
        connection.sendall(head(first) + first)
        replies = connection.recv(100)
        connection.sendall(head(second, "Connection: close") + second)
        replies += read_to_end(connection)
    assert replies.count(b"HTTP/1.1 200 OK") == 2
    assert replies.index(b"data: [DONE]") < replies.rindex(b'"text":"I should say"')


def test_expect_continue_with_a_large_body(server):
    body = json.dumps(SHORT | {"user": "x" * 20_000_000}).encode()
    with server.socket() as connection:
        connection.sendall(head(body, "Expect: 100-continue", "Connection: close"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert b"I should say" in read_to_end(connection)


def test_a_stream_to_an_old_proxy_is_not_chunked(server):
    body = json.dumps(SHORT | {"stream": True}).encode()
    with server.socket() as connection:
        connection.sendall(head(body, version="1.0") + body)
        stream = read_to_end(connection).partition(b"\r\n\r\n")[2]
    assert stream.startswith(b"data: {")
    assert stream.endswith(b"}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize(
    ("data", "status"),
    [(b"Good morning\r\n\r\n", 400), (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 999999999999\r\n\r\n", 413)],
)
def test_unreadable_requests(server, data, status):
    with server.socket() as connection:
        connection.sendall(data)
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.status == json.loads(response.read())["error"]["code"] == status


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_length", [6, 20_000], ids=["decode", "prefill"])
def test_a_hang_up_cancels_every_choice_and_frees_its_pages(server, stream, prompt_length):
    server.wait_until_idle()
    before = server.metrics()
    limit = 32_000 - prompt_length
    request = ENDLESS | {"prompt": [5] * prompt_length, "max_tokens": limit, "n": 2, "stream": stream}
    connection = server.send("/v1/completions", request)
    wait_until(lambda: server.metrics()["kv_cache_usage_perc"] > 0)
    connection.close()
    server.wait_until_idle()
    change = growth(before, server.metrics())
    assert change[ABORTS] == 2
    assert change["generation_tokens_total"] < limit


def test_a_stream_says_nothing_before_its_first_token_yet_is_seen_to_hang_up(plain_server):
    plain_server.wait_until_idle()
    running = plain_server.send("/v1/completions", ENDLESS)
    wait_until(lambda: plain_server.metrics()["num_requests_running"] == 1)
    body = json.dumps(HELLO["request"] | {"stream": True}).encode()
    with plain_server.socket() as queued:
        queued.sendall(head(body).replace(b"/v1/", b"/v1/chat/") + body)
        wait_until(lambda: plain_server.metrics()["num_requests_waiting"] == 1)
        assert queued.recv(10_000).partition(b"\r\n\r\n")[1:] == (b"\r\n\r\n", b"")
    wait_until(lambda: plain_server.metrics()["num_requests_waiting"] == 0)
    assert plain_server.metrics()["num_requests_running"] == 1
    running.close()
    plain_server.wait_until_idle()


def test_metrics_count_a_request(server):
    server.wait_until_idle()
    before = server.metrics()
    chunks = server.stream("/v1/completions", SHORT | {"max_tokens": 100})
    change = growth(before, server.metrics())

    output = len(HELLO["output_ids"])
    assert change["prompt_tokens_total"] == change["request_prompt_tokens_sum"] == 6
    assert change["generation_tokens_total"] == change["request_generation_tokens_sum"] == output
    assert change["request_params_max_tokens_sum"] == 100
    assert (change['request_success_total{finished_reason="stop"}'], change[ABORTS]) == (1, 0)
    assert change["inter_token_latency_seconds_count"] == len(chunks) - 1

    phases = [f"request_{phase}_time" for phase in ("queue", "prefill", "decode", "inference")]
    names = [*phases, "e2e_request_latency", "time_to_first_token", "request_time_per_output_token"]
    assert all(change[f'{name}_seconds_bucket{{le="+Inf"}}'] == 1 for name in names)
    queue, prefill, decode, inference, total, first, per_token = (change[f"{name}_seconds_sum"] for name in names)
    assert min(queue, prefill, decode) > 0
    assert (first, inference, total) == pytest.approx((queue + prefill, prefill + decode, first + decode))
    assert change["inter_token_latency_seconds_sum"] == pytest.approx(decode) == per_token * (output - 1)

    rounds, accepted = change["spec_decode_num_drafts_total"], change["spec_decode_num_accepted_tokens_total"]
    by_position = [change[f'spec_decode_num_accepted_tokens_per_pos_total{{position="{i}"}}'] for i in range(3)]
    assert (rounds, change["spec_decode_num_draft_tokens_total"]) == (len(chunks) - 1, 3 * rounds)
    assert output - 1 <= rounds + accepted <= output, "a round gives its drafts and one more, unless one was the EOS"
    assert (sum(by_position), by_position) == (accepted, sorted(by_position, reverse=True))
    assert sum(name.startswith("spec_decode") for name in change) == 6


def test_metrics_without_drafts(plain_server):
    text = plain_server.fetch("/metrics")[1].decode()
    assert f'vllm:num_preemptions_total{{engine="0",model_name="{MODEL}"}} 0\n' in text
    assert "spec_decode" not in text
