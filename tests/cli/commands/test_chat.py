"""`winnow chat` on a terminal, and against a running server."""

import os
import pty
import re
import select
import subprocess
import termios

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


def test_an_error_leaves_the_conversation_as_it_was(terminal):
    chat = terminal(MODEL, *DEVICE, *SMALL, "--max-model-len", "128")
    assert "128" in chat.type("\x1b[200~" + "上 " * 200 + "\x1b[201~\r").rpartition("error")[2]
    assert chat.prompt_tokens(QUESTION + "\r") == len(SUM["prompt_ids"])


def test_a_model_cannot_command_the_terminal(terminal):
    """Noise this strong writes every byte."""
    chat = terminal(
        MODEL, *DEVICE, *SMALL, "--temperature", "1000", "--top-p", "1", "--seed", "1", "--max-tokens", "300"
    )
    answer = re.sub(
        r"\x1b\[[02]m|\r\n", "", chat.type("Hello\r").partition("\x1b[?2004l")[2].partition("prompt tokens")[0]
    )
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
