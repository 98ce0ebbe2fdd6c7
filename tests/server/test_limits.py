"""What a client gets for too much, or for too little."""

import contextlib
import http.client
import json
import select
import socket

import pytest

from harness import ENDLESS, MODEL, PATIENCE, Server, wait_until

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


def test_a_client_that_sends_all_before_it_reads_learns_why(server):
    body = json.dumps(SHORT).encode().ljust(MAX_BODY)
    assert server.fetch(PATH, body)[0] == 200
    assert server.fetch(PATH, body + b" ")[0] == 413
    with server.socket() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: " + b"c" * 20_000_000 + b"\r\n\r\n")
        assert status(connection) == 431


def test_too_many_values(server):
    code, reply = server.fetch(PATH, b'{"metadata":[' + b"0," * 2**23 + b"0]}")
    assert (code, b"more than 8388608 values" in reply) == (400, True)


def test_bodies_that_never_end_hold_bounded_memory_and_leave_room_for_small_ones(server):
    almost = head(MAX_BODY) + bytes(MAX_BODY - 1)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(server.socket()) for _ in range(9)]
        for connection in connections:
            connection.sendall(almost)
        answered = select.select(connections, [], [], PATIENCE)[0]
        assert {status(connection) for connection in answered} == {503}
        assert server.fetch(PATH, SHORT)[0] == 200
    wait_until(lambda: server.fetch(PATH, json.dumps(SHORT).encode().ljust(MAX_BODY))[0] == 200)


def test_a_full_queue_says_so_until_it_empties(plain_server):
    plain_server.wait_until_idle()
    with contextlib.closing(plain_server.send(PATH, ENDLESS | {"prompt": [[5]] * 16, "n": 1024})):
        wait_until(lambda: plain_server.metrics()["num_requests_waiting"] > 0)
        code, reply = plain_server.fetch(PATH, SHORT)
        assert (code, b"The queue is full" in reply) == (503, True)
        assert plain_server.fetch("/health")[0] == 200
    wait_until(lambda: plain_server.fetch(PATH, SHORT)[0] == 200)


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
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((impatient.host, impatient.port))
        connection.sendall(head(len(body)) + body)
        wait_until(lambda: impatient.metrics()[aborts] == before + 8)
