"""What a client gets for too much, or for too little."""

import contextlib
import http.client
import json
import os
import re
import resource
import select
import socket
from pathlib import Path

import pytest

from harness import ENDLESS, MODEL, PATIENCE, SANITIZED, Server, wait_until

PATH = "/v1/completions"
MAX_BODY = 64 << 20
SHORT = {"prompt": [5], "max_tokens": 1}


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), MODEL, "--idle-timeout", "1") as running:
        yield running


def head(length):
    return f"POST {PATH} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n".encode()


def status(connection):
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        assert json.loads(response.read())["error"]["code"] == response.status
        return response.status


@contextlib.contextmanager
def capped(server, megabytes):
    """Meanwhile the kernel refuses it more memory than that, and ends it after 10 s of CPU time."""
    pid = server.process.pid
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    data = int(re.search(r"VmData:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    caps = {resource.RLIMIT_DATA: data + (megabytes << 20), resource.RLIMIT_CPU: ticks // os.sysconf("SC_CLK_TCK") + 10}
    with contextlib.ExitStack() as stack:
        for kind, cap in () if SANITIZED else caps.items():
            before = resource.prlimit(pid, kind, (cap, resource.prlimit(pid, kind)[1]))
            stack.callback(resource.prlimit, pid, kind, before)
        yield
        wait_until(lambda: server.fetch(PATH, SHORT)[0] == 200)


def test_the_largest_body_passes(server):
    body = json.dumps(SHORT).encode().ljust(MAX_BODY)
    assert server.fetch(PATH, body)[0] == 200
    assert server.fetch(PATH, body + b" ")[0] == 413


def test_a_million_tokens_pass(server):
    assert server.complete([1000] * 2**20, max_tokens=1, truncate_prompt_tokens=8)["usage"]["prompt_tokens"] == 8
    turn = [{"role": "user", "content": "What time is it? " * 20}, {"role": "assistant", "content": "Noon."}]
    assert server.json("/v1/messages/count_tokens", {"messages": turn * 10_000})["input_tokens"] > 2**20


CHUNKED = f"POST {PATH} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
FLOODS = {
    "body": (head(2**40), b"a", 413),
    "chunks": (CHUNKED, b"ffff\r\n" + bytes(0xFFFF) + b"\r\n", 413),
    "path": (b"GET /", b"a", 431),
    "header": (b"GET /health HTTP/1.1\r\nCookie: ", b"c", 431),
    # Each read of 512 bytes ends just inside a name, where Beast loses count.
    "headers": (b"GET /health HTTP/1.1\r\na: ".ljust(509, b"b") + b"\r\na", b": ".ljust(509, b"b") + b"\r\na", 431),
    "extension": (CHUNKED + b"5;a=", b"b", 431),
    "trailers": (CHUNKED + b"0\r\n", b"a: b\r\n", 431),
}


@pytest.mark.parametrize(("start", "piece", "code"), FLOODS.values(), ids=FLOODS)
def test_a_client_that_sends_far_too_much_before_it_reads_learns_why(server, start, piece, code):
    megabytes = 256 if code == 413 else 16
    block = piece * (2**20 // len(piece))
    with capped(server, megabytes), server.socket() as connection:
        connection.sendall(start)
        for _ in range(megabytes * 5 // 4):
            connection.sendall(block)
        assert status(connection) == code


def many(count):
    return dict.fromkeys(map(str, range(count)), 1)


def chain(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


ASKED = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
SPACE = {"type": "namespace", "name": "s" * 10**6, "tools": [{"type": "function", "name": "f"}] * 10**4}
EXCESSES = {
    "128 levels": (PATH, lambda: b'{"a":' + b"[" * 10**7, 64),
    "8388608 values": (PATH, lambda: b'{"a":[' + b"0," * 2**24, 512),
    "n must be at most 1024": (PATH, lambda: SHORT | {"n": 2**31 - 1}, 16),
    "split it into several": (PATH, lambda: {"prompt": [[5] * 30_000] * 16, "n": 1024}, 64),
    "grammar of over": (PATH, lambda: SHORT | {"guided_json": {"const": "a" * 10**7}}, 192),
    "nested too deep": (PATH, lambda: SHORT | {"guided_json": chain(15_000)}, 1024),  # Mostly stack that is not used.
    "256 keys": ("/v1/chat/completions", lambda: ASKED | {"chat_template_kwargs": many(200_000)}, 192),
    "at most 256 keys": (
        "/v1/messages",
        lambda: ASKED | {"thinking": {"type": "enabled"}, "chat_template_kwargs": many(200_000)},
        192,
    ),
    "256 bytes": ("/v1/responses", lambda: {"input": "Hi", "tools": [SPACE]}, 64),
}


@pytest.mark.parametrize("cause", EXCESSES)
def test_a_request_past_a_limit_is_refused_cheaply(server, cause):
    path, make, megabytes = EXCESSES[cause]
    with capped(server, megabytes):
        code, reply = server.fetch(path, make())
    assert (code, cause in reply.decode()) == (400, True), reply


@pytest.mark.skipif(SANITIZED, reason="its frames are larger than the stack is made for")
def test_a_pattern_that_recurses_for_each_byte(server):
    with capped(server, 256):
        code, reply = server.fetch(PATH, SHORT | {"guided_json": {"type": "string", "pattern": "a" + "*" * 10**5}})
    assert (code, b"nested too deep" in reply) == (400, True), reply


def test_a_turn_of_many_items_is_not_copied_for_each(server):
    items = [{"role": "assistant", "content": "a" * 100}] * 40_000
    with capped(server, 512):
        assert b"maximum context length" in server.fetch("/v1/responses", {"input": items})[1]


def test_bodies_that_are_only_announced_take_no_memory(server):
    with contextlib.ExitStack() as stack, capped(server, 32):
        connections = [stack.enter_context(server.socket()) for _ in range(50)]
        for connection in connections:
            connection.sendall(head(MAX_BODY) + b"{")
        assert server.fetch("/health")[0] == 200
        assert select.select(connections, [], [], 0)[0] == []


@pytest.mark.skipif(SANITIZED, reason="it needs the cap")
def test_a_body_that_there_is_no_memory_for(server):
    with capped(server, 32):
        assert server.fetch(PATH, bytes(MAX_BODY))[0] == 503


def test_bodies_that_never_end_hold_bounded_memory_and_leave_room_for_small_ones(server):
    almost = head(MAX_BODY) + bytes(MAX_BODY - 1)
    with contextlib.ExitStack() as stack, capped(server, 1280):
        connections = [stack.enter_context(server.socket()) for _ in range(24)]
        for connection in connections:
            connection.sendall(almost)
        answered = select.select(connections, [], [], PATIENCE)[0]
        assert {status(connection) for connection in answered} == {503}
        assert server.fetch(PATH, SHORT)[0] == 200
    wait_until(lambda: server.fetch(PATH, json.dumps(SHORT).encode().ljust(MAX_BODY))[0] == 200)


def test_replies_that_are_not_read_count_as_bodies_do(server):
    echo = json.dumps({"input": "Hi", "max_output_tokens": 1, "metadata": "a" * 20_000_000}).encode()
    with contextlib.ExitStack() as stack:
        for _ in range(7):
            stack.enter_context(server.socket()).sendall(head(MAX_BODY) + bytes(MAX_BODY - 1))
        responses = [
            stack.enter_context(contextlib.closing(server.send("/v1/responses", echo))).getresponse() for _ in range(4)
        ]
        assert [response.status for response in responses] == [200, 200, 200, 503]


def test_a_full_queue_says_so_until_it_empties(plain_server):
    plain_server.wait_until_idle()
    largest = ENDLESS | {"prompt": [[5]] * 16, "n": 1024}
    with capped(plain_server, 256), contextlib.closing(plain_server.send(PATH, largest)):
        wait_until(lambda: plain_server.metrics()["num_requests_waiting"] > 0)
        code, reply = plain_server.fetch(PATH, SHORT)
        assert (code, b"The queue is full" in reply) == (503, True)
        assert plain_server.fetch("/health")[0] == 200


@pytest.mark.parametrize("sent", [b"POST /v1/comp", head(100) + b"{"])
def test_a_request_that_stops_arriving(impatient, sent):
    with impatient.socket() as connection:
        connection.sendall(sent)
        assert status(connection) == 408


def test_an_idle_connection_is_closed_but_not_one_that_waits_for_its_reply(impatient):
    waiting = impatient.send(PATH, ENDLESS | {"n": 64})
    wait_until(lambda: impatient.metrics()["num_requests_running"] > 0)
    for _ in range(2):
        with impatient.socket() as idle:
            assert idle.recv(1) == b""
    assert impatient.metrics()["num_requests_running"] > 0
    waiting.close()


def test_a_client_that_stops_reading_is_dropped(impatient):
    impatient.wait_until_idle()
    aborts = 'request_success_total{finished_reason="abort"}'
    before = impatient.metrics()[aborts]
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20, "n": 8}).encode()
    with capped(impatient, 64), socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((impatient.host, impatient.port))
        connection.sendall(head(len(body)) + body)
        wait_until(lambda: impatient.metrics()[aborts] == before + 8)
