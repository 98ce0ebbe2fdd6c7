#!/usr/bin/env python3
"""Checks that the server's CPU time and memory grow in step with a request, from its usual size to ten times that.

Usage: bench/growth.py [CASE...] [--winnow PROGRAM] [--megabytes SIZE]

Prompts are read, rendered and tokenized whole, and then cut to a few tokens, so that the model's own work stays out.
"""

import argparse
import contextlib
import ctypes
import http.client
import itertools
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from workloads import ROOT

FACTOR = 10
SLACK = 2.5  # For sorting, vectors that double, and caches that are outgrown. A square would need 10.
BRIEF = {"max_tokens": 1, "max_output_tokens": 1, "truncate_prompt_tokens": -1, "truncation": "auto"}
PROSE = "Hana has 8 tickets, and went to the river in Αθήνα today.\n"


class Case(NamedTuple):
    path: str
    fields: Callable[[int], dict[str, Any]]  # With so many of the item that it repeats.
    share: float = 1  # Of the size, for what has a lower limit than the body.
    quadratic: bool = False  # Known to be, and so only shown.

    def body(self, size: float) -> bytes:
        def encode(count: int) -> bytes:
            return json.dumps(BRIEF | self.fields(count), ensure_ascii=False, separators=(",", ":")).encode()

        item_bytes = (len(encode(2000)) - len(encode(1000))) / 1000
        return encode(round(size * self.share / item_bytes))


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def outgrows(self, usual: "Cost") -> bool:
        noise = Cost(seconds=0.01, megabytes=2)
        return any(ours > SLACK * FACTOR * max(theirs, least) for ours, theirs, least in zip(self, usual, noise))


def user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def names(count: int) -> Iterator[str]:
    return (f"n{index:07}" for index in range(count))


def turns(count: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle([user("a"), {"role": "assistant", "content": "b"}]), count))


def calls(count: int) -> list[Any]:
    asked = [{"id": name, "function": {"name": "f", "arguments": '{"a":1}'}} for name in names(count)]
    results = [{"role": "tool", "tool_call_id": name, "content": "b"} for name in names(count)]
    return [{"role": "assistant", "tool_calls": asked}, *reversed(results)]


def integers(keys: Iterable[str]) -> dict[str, Any]:
    return {"type": "object", "properties": {key: {"type": "integer"} for key in keys}}


def tool(name: str, parameters: int) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "parameters": integers(names(parameters))}}


def said(text: str) -> Case:
    return Case(CHAT, lambda count: {"messages": [user(text * count)]})


def bound(schema: Callable[[list[str]], Any], quadratic: bool = False) -> Case:
    return Case(CHAT, lambda count: {"messages": turns(1), "guided_json": schema(list(names(count)))}, 0.005, quadratic)


CHAT = "/v1/chat/completions"
CASES = {
    "Prose": said(PROSE),
    "A run of one letter": said("l"),
    "A run of spaces": said(" "),
    "A run of line ends": said("\n"),
    "A run of one digit": said("1"),
    "A run of one emoji": said("🌾"),
    "A run of one accent": said("\u0301"),
    "A run of a control token": said("<|user|>"),
    "Token ids": Case("/v1/completions", lambda count: {"prompt": [1000] * count}),
    "Tiny messages": Case(CHAT, lambda count: {"messages": turns(count)}),
    "Tiny parts of a message": Case(CHAT, lambda count: {"messages": [user([{"type": "text", "text": "a"}] * count)]}),
    "Calls and their results": Case(CHAT, lambda count: {"messages": calls(count)}),
    "Tools": Case(CHAT, lambda count: {"messages": turns(1), "tools": [tool(name, 1) for name in names(count)]}),
    "Parameters of a tool": Case(CHAT, lambda count: {"messages": turns(1), "tools": [tool("f", count)]}),
    "Unknown fields": Case(CHAT, lambda count: {"messages": turns(1)} | dict.fromkeys(names(count), 1)),
    "Tiny messages, Anthropic's": Case("/v1/messages/count_tokens", lambda count: {"messages": turns(count)}),
    "Tiny items of one turn": Case("/v1/responses", lambda count: {"input": turns(2)[1:] * count}),
    "Tokenizing prose": Case("/tokenize", lambda count: {"prompt": PROSE * count, "return_token_strs": True}),
    "Detokenizing": Case("/detokenize", lambda count: {"tokens": [1000] * count}),
    "A schema's choices": bound(lambda words: {"enum": words}),
    "A schema's required properties": bound(lambda words: integers(words) | {"required": words}),
    "A schema's optional properties": bound(integers, quadratic=True),
}


@contextlib.contextmanager
def serve(winnow: Path) -> Iterator[tuple[int, http.client.HTTPConnection]]:
    """Gives the server's process id, and a connection to it."""
    flags = "--host 127.0.0.1 --port 0 --device cpu --threads 1 --max-model-len 16".split()
    command = [str(winnow), "serve", str(ROOT / "models/tiny-glm-dsa"), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            for line in server.stderr or ():
                log += line
                if listening := re.search(r"Listening on http://(\S+)", line):
                    break
            else:
                sys.exit(log)
            with contextlib.closing(http.client.HTTPConnection(listening[1])) as connection:
                yield server.pid, connection
        finally:
            server.kill()


def spent(server: int) -> Cost:
    """CPU time, which other programs hardly change, and the most memory so far, with those of its helpers."""
    seconds, kibibytes = 0.0, 0
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            text = status.read_text()
            if re.search(rf"^P?Pid:\s+{server}$", text, re.MULTILINE):
                clock = ctypes.c_int()
                ctypes.CDLL(None).clock_getcpuclockid(int(status.parent.name), ctypes.byref(clock))
                seconds += time.clock_gettime(clock.value)
                kibibytes += sum(map(int, re.findall(r"VmHWM:\s+(\d+)", text)))
    return Cost(seconds, kibibytes * 1024 / 1e6)


def ask(connection: http.client.HTTPConnection, path: str, body: bytes) -> None:
    connection.request("POST", path, body)
    response = connection.getresponse()
    reply = response.read()
    if response.status != 200:
        sys.exit(f"{path} refused {len(body)} bytes: {reply.decode()}")


def measure(winnow: Path, case: Case, size: float) -> Cost:
    """On a new server, which has answered only a small request of the kind."""
    with serve(winnow) as (pid, connection):
        ask(connection, case.path, case.body(100 / case.share))
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forgets the peak of start-up.
        start = spent(pid)
        ask(connection, case.path, case.body(size))
        return Cost(*(after - before for before, after in zip(start, spent(pid))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=[""], metavar="CASE", help="a part of its name (all)")
    parser.add_argument("--winnow", type=Path, default=ROOT / "build/winnow")
    parser.add_argument("--megabytes", type=float, default=1, help="the usual size of a body (1)")
    options = parser.parse_args()
    if not options.winnow.is_file():
        parser.error(f"there is no {options.winnow}; ./run --version builds it")
    cases = {name: case for name, case in CASES.items() if any(part in name for part in options.cases)}
    if not cases:
        parser.error(f"the cases are: {'; '.join(CASES)}")

    steep = []
    print(f"| Request | CPU ms | At {FACTOR}× | Memory, MB | At {FACTOR}× |\n|---|---|---|---|---|")
    for name, case in cases.items():
        usual, large = (measure(options.winnow.resolve(), case, options.megabytes * 1e6 * each) for each in (1, FACTOR))
        times = f"{usual.seconds * 1e3:,.0f} | {large.seconds * 1e3:,.0f}"
        print(f"| {name} | {times} | {usual.megabytes:,.0f} | {large.megabytes:,.0f} |", flush=True)
        if large.outgrows(usual) and not case.quadratic:
            steep.append(name)
    if steep:
        print(f"These grow over {SLACK * FACTOR:.0f} times: {'; '.join(steep)}", file=sys.stderr)
    return int(bool(steep))


if __name__ == "__main__":
    sys.exit(main())
