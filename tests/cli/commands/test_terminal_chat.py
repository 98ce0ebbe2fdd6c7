"""`winnow chat` on a terminal, and against a running server."""

import http.server
import json
import os
import pty
import re
import select
import signal
import subprocess
import termios
import threading

import pytest

from harness import DEVICE, EXPECTED, MODEL, PATIENCE, ROOT, SMALL, WINNOW, environment, reasoning_and_content, winnow

SUM = EXPECTED["chats"][3]
QUESTION = SUM["request"]["messages"][0]["content"]
PROMPT = r"\x1b\[\?2004h.*> "
UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"


class Terminal:
    def __init__(self, *arguments):
        self.end, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (40, 100))
        command = ["setsid", "--ctty", WINNOW, "chat", "--temperature", "0", *arguments]
        streams = dict(stdin=theirs, stdout=theirs, stderr=theirs)
        self.process = subprocess.Popen(command, cwd=ROOT, env=environment(TERM="xterm", EDITRC="/dev/null"), **streams)
        os.close(theirs)
        self.read_until(PROMPT)

    def read_until(self, pattern):
        shown = b""
        while not re.search(pattern.encode(), shown, re.DOTALL):
            assert select.select([self.end], [], [], PATIENCE)[0], shown
            shown += os.read(self.end, 65536)
        return shown.decode(errors="replace")

    def type(self, keys, until=PROMPT):
        os.write(self.end, keys.encode())
        return self.read_until(until)

    def prompt_tokens(self, keys):
        return int(re.search(r"(\d+) prompt tokens", self.type(keys))[1])

    def leave(self, keys):
        os.write(self.end, keys.encode())
        return self.process.wait(PATIENCE)


@pytest.fixture
def terminal():
    opened = []
    yield lambda *arguments: opened.append(Terminal(*arguments)) or opened[-1]
    for each in opened:
        each.process.kill()
        each.process.wait()
        os.close(each.end)


@pytest.fixture(params=["own model", "url"])
def source(request, server):
    return ("--url", server.url + "/v1") if request.param == "url" else (MODEL, *DEVICE, *SMALL)


def test_reasoning_is_dimmed_and_commands_work(terminal, source):
    chat = terminal(*source)
    shown = chat.type(QUESTION + "\r")
    reasoning, content = reasoning_and_content(SUM)
    assert "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", shown)[:-1]) == reasoning
    assert f"\r\n\r\n{content}\r\n" in shown
    assert "/clear" in chat.type("/help\r")
    assert chat.prompt_tokens(QUESTION + "\r") > len(SUM["prompt_ids"])
    chat.type("/clear\r")
    assert chat.prompt_tokens(UP + UP + "\r") == len(SUM["prompt_ids"])
    assert chat.leave("/exit\r") == 0


def test_a_paste_is_one_turn_and_can_be_edited(terminal, serve):
    server = serve(MODEL, "--enable-log-requests")
    chat = terminal("--url", server.url, "--max-tokens", "1")
    long = "z" * 1500
    chat.type(f"dropped{CTRL_C}\x1b[200~上海\r/exit\r\n\t{long}\x1b[201~ac{LEFT}b\r")
    assert chat.leave(CTRL_D) == 0
    assert server.log().count("Received") == 1
    assert rf'"content":"上海\n/exit\n\t{long}abc"' in server.log()


@pytest.mark.parametrize("remote", [False, True])
def test_ctrl_c_stops_the_answer_and_not_the_program(terminal, serve, flash, remote):
    """Greedy random weights never come to an end."""
    server = serve(flash)
    chat = terminal(*(("--url", server.url) if remote else (flash, *DEVICE, *SMALL)))
    chat.type("Hello\r", until=r"\x1b\[2m")
    assert "[Stopped]" in chat.type(CTRL_C)
    server.wait_until_idle()
    assert chat.leave("/exit\r") == 0


def test_a_paste_during_an_answer_is_the_next_turn(terminal, serve, flash):
    server = serve(flash, "--enable-log-requests")
    chat = terminal("--url", server.url)
    chat.type("Hello\r", until=r"\x1b\[2m")
    assert "\x1b[?2004l" not in chat.type("\x1b[200~one\r\n/exit\r\ntwo\x1b[201~", until=r"\x1b\[2m")
    os.killpg(chat.process.pid, signal.SIGINT)  # The key would also empty the terminal's queue.
    chat.read_until(r"Stopped.*two")
    chat.type("\r", until=r"\x1b\[2m")
    chat.type(CTRL_C)
    assert chat.leave("/exit\r") == 0
    assert r'"content":"one\n/exit\ntwo"' in server.log()
    assert termios.tcgetattr(chat.end)[3] & termios.ECHO


def test_an_error_leaves_the_conversation_as_it_was(terminal):
    chat = terminal(MODEL, *DEVICE, *SMALL, "--max-model-len", "128")
    assert "128" in chat.type("\x1b[200~" + "上 " * 200 + "\x1b[201~\r").rpartition("error")[2]
    assert chat.prompt_tokens(QUESTION + "\r") == len(SUM["prompt_ids"])


def test_a_model_cannot_command_the_terminal(terminal):
    """Noise this strong writes every byte."""
    chat = terminal(
        MODEL, *DEVICE, *SMALL, "--temperature", "1000", "--top-p", "1", "--seed", "1", "--max-tokens", "300"
    )
    answer = re.sub(r"\x1b\[[02]m|\r\n", "", chat.type("Hello\r").partition("Hello")[2].partition("prompt tokens")[0])
    assert "\ufffd" in answer
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", answer)


def test_a_server_gives_a_pipe_what_an_own_model_does(server):
    flags, turns = ("--temperature", "0", "--system", "Be brief."), f"{QUESTION}\nHello\n"
    own = winnow("chat", MODEL, *DEVICE, *SMALL, *flags, stdin=turns)
    remote = winnow("chat", "--url", server.url, *flags, stdin=turns)
    assert remote.stdout == own.stdout != ""
    assert re.findall(r"\d+ prompt tokens", remote.stderr) == re.findall(r"\d+ prompt tokens", own.stderr)


def test_what_a_server_cannot_do_is_explained(serve):
    server = serve(MODEL, "--api-key", "right")

    def chat(*arguments, **variables):
        return winnow("chat", "--url", server.url, "--max-tokens", "1", *arguments, stdin="Hello\n", **variables)

    assert chat("--api-key", "right").returncode == chat(OPENAI_API_KEY="right").returncode == 0
    assert "OPENAI_API_KEY" in chat().stderr
    assert "`other` does not exist" in chat("other", "--api-key", "right").stderr
    assert "--tensor-parallel-size cannot go with --url" in chat("-tp", "2").stderr


@pytest.fixture
def other_server():
    """It wants no key, and answers a chat with its `reply`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, '{"data": [{"id": "m"}]}')

        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(*server.reply)

        def answer(self, status, body):
            server.keys.add(self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.keys, server.url = [], set(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_another_server_gets_the_seed_but_no_key_that_it_did_not_ask_for(other_server):
    other_server.reply = 200, 'data:{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}\n\n'
    result = winnow("chat", "--url", other_server.url, "--seed", "7", stdin="Hello\n", OPENAI_API_KEY="private")
    assert (result.returncode, result.stdout) == (0, "Hi\n")
    assert (other_server.keys, other_server.bodies[0]["seed"]) == ({None}, 7)


def test_a_servers_error_cannot_command_the_terminal(other_server):
    other_server.reply = 500, "a\x1b[2Jb"
    assert "500: a\ufffd[2Jb" in winnow("chat", "--url", other_server.url, stdin="Hello\n").stderr


def test_a_password_in_the_url_is_not_shown(other_server):
    other_server.reply = 500, "no"
    result = winnow("chat", "--url", other_server.url.replace("//", "//me:hunter2@"), stdin="Hello\n")
    assert f" at {other_server.url}" in result.stderr and f"{other_server.url} answered 500" in result.stderr
    assert "hunter2" not in result.stderr
