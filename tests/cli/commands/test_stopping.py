"""How `serve` ends at a signal."""

import json
import signal

import pytest

from harness import ENDLESS, MODEL, PATIENCE, events, wait_until

SHUTTING_DOWN = "The server is shutting down."


def test_a_signal_lets_open_requests_finish_and_takes_no_more(serve):
    server = serve(MODEL, "--shutdown-timeout", str(PATIENCE), "--max-num-seqs", "1")
    # The others wait behind this one, so they cannot end before the signal.
    blocker = server.send("/v1/completions", ENDLESS)
    wait_until(lambda: server.metrics()["num_requests_running"] == 1)
    short = ENDLESS | {"max_tokens": 5}
    whole, stream = (server.send("/v1/completions", short | {"stream": stream}) for stream in (False, True))
    idle = server.socket()
    wait_until(lambda: server.metrics()["num_requests_waiting"] == 2)

    server.process.terminate()
    assert idle.recv(1) == b""
    for path, body in [("/health", None), ("/v1/completions", short)]:
        status, data = server.fetch(path, body)
        assert (status, json.loads(data)["error"]["message"]) == (503, SHUTTING_DOWN)
    assert (server.metrics("winnow:")["ready"], server.metrics()["num_requests_waiting"]) == (0, 2)
    blocker.close()
    assert json.load(whole.getresponse())["usage"]["completion_tokens"] == 5
    assert list(events(stream.getresponse()))[-1]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(PATIENCE) == 0
    for connection in (whole, stream, idle):
        connection.close()


@pytest.mark.parametrize(("timeout", "second"), [(0, None), (10 * PATIENCE, signal.SIGINT)])
def test_the_deadline_or_a_second_signal_cancels_them(serve, timeout, second):
    server = serve(MODEL, "--shutdown-timeout", str(timeout), "-pp", "2", "--device-ids", "0,0")
    whole, stream = (server.send("/v1/completions", ENDLESS | {"stream": stream}) for stream in (False, True))
    chunks = events(stream.getresponse())
    next(chunks)
    wait_until(lambda: server.metrics()["num_requests_running"] == 2)
    server.process.terminate()
    if second:
        wait_until(lambda: "until a second signal" in server.log())
        server.process.send_signal(second)
    assert list(chunks)[-1]["error"]["message"] == SHUTTING_DOWN
    response = whole.getresponse()
    assert (response.status, json.load(response)["error"]["message"]) == (503, SHUTTING_DOWN)
    assert server.process.wait(PATIENCE) == 0
    whole.close()
    stream.close()
    assert serve(MODEL, "--port", str(server.port)).fetch("/health")[0] == 200


@pytest.mark.parametrize(("path", "last"), [("/v1/messages", "error"), ("/v1/responses", "response.failed")])
def test_the_deadline_ends_a_stream_in_its_own_protocol(serve, path, last):
    server = serve(MODEL, "--shutdown-timeout", "0")
    prompt = {"input": "Hi"} if last != "error" else {"messages": [{"role": "user", "content": "Hi"}]}
    connection = server.send(path, prompt | {"max_tokens": 30_000, "logit_bias": {"50": 100}, "stream": True})
    response = connection.getresponse()
    server.process.terminate()
    name, data = response.read().decode().splitlines()[-3:-1]
    assert name == f"event: {last}"
    assert SHUTTING_DOWN in data
    assert server.process.wait(PATIENCE) == 0
    connection.close()
