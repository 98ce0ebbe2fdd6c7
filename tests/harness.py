"""Runs the real `winnow` program for the tests of the server and the commands.

WINNOW_BUILD_DIR names the folder that holds it (`build`), and WINNOW_TEST_DEVICE its --device (`auto`).
"""

import contextlib
import fcntl
import functools
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WINNOW = ROOT / os.environ.get("WINNOW_BUILD_DIR", "build") / "winnow"
MODEL = "models/tiny-glm-dsa"
EXPECTED = json.loads((ROOT / "tests/data/expected.json").read_text(encoding="utf-8"))
ENDLESS = {"prompt": EXPECTED["chats"][0]["prompt_ids"], "ignore_eos": True, "max_tokens": 30_000}
THREE_DRAFTS = ("--speculative-config", '{"method":"mtp","num_speculative_tokens":3}')
DEVICE_KIND = os.environ.get("WINNOW_TEST_DEVICE", "auto")
CAPABILITY = int(os.environ.get("WINNOW_TEST_CAPABILITY") or 0) or None
DEVICE = (
    "--device",
    DEVICE_KIND,
    "--threads",
    "1",
    *(("--cuda-capability", str(CAPABILITY / 10)) if CAPABILITY else ()),
)
SMALL = ("--kv-cache-memory-bytes", "1G", "--max-num-seqs", "8")  # So that several servers fit on one GPU.
SANITIZED = WINNOW.exists() and re.search(b"__[at]san_init", WINNOW.read_bytes()) is not None  # And so slow and large.
PATIENCE = 300  # Seconds after which something has hung. No test measures time.
_EMPTY_HF_HOME = tempfile.TemporaryDirectory(prefix="winnow-hf-")


def environment(**extra: str) -> dict[str, str]:
    """Without the user's hub, cache, token or proxy, so that no test can reach or change them."""
    theirs = re.compile(
        r"WINNOW_(HOST|CLUSTER_KEY)|(VLLM|HF|HUGGING_?FACE|OPENAI)_.*|TRANSFORMERS_OFFLINE|.*_proxy", re.IGNORECASE
    )
    kept = {name: value for name, value in os.environ.items() if not theirs.fullmatch(name)}
    return kept | {"HF_HUB_OFFLINE": "1", "HF_HOME": _EMPTY_HF_HOME.name} | extra


def winnow(*arguments: str | Path, stdin: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [WINNOW, *arguments],
        cwd=ROOT,
        env=environment(**variables),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE,
        check=False,
    )


def wait_until(condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The chunks of a stream, whose framing must be exact."""
    assert response.status == 200, response.read()
    assert response.headers["Content-Type"].startswith("text/event-stream")
    while True:
        line = response.readline()
        if line == b": keep-alive\n":
            assert response.readline() == b"\n"
            continue
        assert line.startswith(b"data: ")
        assert response.readline() == b"\n"
        if line == b"data: [DONE]\n":
            assert response.read() == b""
            return
        yield json.loads(line.removeprefix(b"data: "))


def reasoning_and_content(chat: dict[str, Any]) -> tuple[str, str]:
    """Of one of the expected chats."""
    reasoning, _, content = chat["text"].partition("<tool_call>")[0].rpartition("</think>")
    return reasoning, content


def scripted(text: str) -> dict[str, Any]:
    """Fields of any protocol that make the bundled model write this, with each of GLM's tags as one token."""
    return {
        "structured_outputs": {"structural_tag": json.dumps({"format": {"type": "const_string", "value": text}})},
        "logit_bias": dict.fromkeys(map(str, range(1007, 1017)), 100),
        "chat_template_kwargs": {"enable_thinking": False},
    }


def showing_template(path: Path) -> str:
    """The same template, but on request it fails with the prompt as its message. See Server.shown_prompt."""
    source = path.read_text(encoding="utf-8").removesuffix("\n")
    return "{% set p %}" + source + "{% endset %}{{ raise_exception('SHOWN:' + p) if show is defined else p }}"


class Process:
    """`winnow serve`, just started."""

    def __init__(self, folder: Path, *arguments: str | Path, **variables: str) -> None:
        self._log = folder / "server.log"
        with self._log.open("wb") as log:
            command = [WINNOW, "serve", "--port", "0", *DEVICE, *SMALL, *arguments]
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment(**variables), stderr=log)

    def log(self) -> str:
        return self._log.read_text(encoding="utf-8")

    def memory(self, field: str = "VmHWM") -> float:
        """In MiB. By default, the peak of what is resident."""
        return int(Path(f"/proc/{self.process.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024

    def helpers(self) -> dict[int, str]:
        """The state of each of its child processes: R while it works."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, parent = path.read_text().rpartition(")")[2].split()[:2]
                if int(parent) == self.process.pid:
                    found[int(path.parent.name)] = state
        return found


def pause(seconds: float, *servers: Process) -> None:
    for server in servers:
        server.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    for server in servers:
        server.process.send_signal(signal.SIGCONT)


class Server(Process):
    """One that is ready, on a free port of the loopback interface."""

    def __init__(self, folder: Path, *arguments: str | Path, **variables: str) -> None:
        super().__init__(folder, *arguments, **variables)
        address = re.compile(r"Listening on https?://(.+):(\d+)\n")
        wait_until(lambda: address.search(self.log()) or self.process.poll() is not None)
        found = address.search(self.log())
        assert found, self.log()
        self.host, self.port = found[1], int(found[2])

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"

    @functools.cached_property
    def client(self) -> Any:
        import openai  # Only here, so that compare_formats.py runs where it is not installed.

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @functools.cached_property
    def anthropic(self) -> Any:
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url,
            api_key="none",
            max_retries=0,
            timeout=PATIENCE,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        for name in {"client", "anthropic"} & vars(self).keys():
            getattr(self, name).close()
        self.process.terminate()
        try:
            assert self.process.wait(PATIENCE) == 0, self.log()
        finally:
            self.process.kill()

    def socket(self) -> socket.socket:
        return socket.create_connection((self.host, self.port), PATIENCE)

    def send(self, path: str, body: Any = None, headers: dict[str, Any] | None = None) -> http.client.HTTPConnection:
        """A POST of `body` as JSON, or as it is if it is bytes. Without one, a GET."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE)
        if body is None:
            connection.request("GET", path, headers=headers or {})
        else:
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            connection.request("POST", path, data, {"Content-Type": "application/json"} | (headers or {}))
        return connection

    def fetch(self, path: str, body: Any = None) -> tuple[int, bytes]:
        connection = self.send(path, body)
        response = connection.getresponse()
        result = response.status, response.read()
        connection.close()
        return result

    def json(self, path: str, body: Any = None) -> Any:
        status, data = self.fetch(path, body)
        assert status == 200, data
        return json.loads(data)

    def stream(self, path: str, body: dict[str, Any]) -> list[Any]:
        connection = self.send(path, body | {"stream": True})
        chunks = list(events(connection.getresponse()))
        connection.close()
        return chunks

    def named_events(self, path: str, body: dict[str, Any]) -> list[Any]:
        """Of a stream in which each event has a name, which its data repeats."""
        status, data = self.fetch(path, body | {"stream": True})
        assert status == 200, data
        found = re.findall(r"event: (.+)\ndata: (.+)\n\n", data.decode())
        assert "".join(f"event: {name}\ndata: {text}\n\n" for name, text in found) == data.decode()
        assert all(json.loads(text)["type"] == name for name, text in found)
        return [json.loads(text) for _, text in found]

    def shown_prompt(self, path: str, body: dict[str, Any]) -> str:
        """For a protocol that has no other way to show one. The marks on untrusted text are left out."""
        _, data = self.fetch(path, body | {"chat_template_kwargs": {"show": True}})
        return str(json.loads(data)["error"]["message"]).partition("SHOWN:")[2].replace("\ufffd", "")

    def complete(self, prompt: Any, **fields: Any) -> Any:
        return self.json("/v1/completions", {"prompt": prompt, **fields})

    def prompt_logprobs(self, prompt: str | list[int]) -> list[float]:
        """Of every token but the first."""
        (choice,) = self.complete(prompt, max_tokens=0, echo=True, logprobs=0)["choices"]
        return list(choice["logprobs"]["token_logprobs"][1:])

    def draft_acceptance(self) -> float:
        metrics = self.metrics()
        return metrics["spec_decode_num_accepted_tokens_total"] / metrics["spec_decode_num_draft_tokens_total"]

    def chat(self, messages: str | list[Any], **fields: Any) -> Any:
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.json("/v1/chat/completions", {"messages": messages, **fields})

    def metrics(self, prefix: str = "vllm:") -> dict[str, float]:
        """By name without the prefix, with only the labels that tell series apart: `a_total{position="0"}`."""
        values = {}
        for line in self.fetch("/metrics")[1].decode().splitlines():
            if not line.startswith(prefix):
                continue
            found = re.fullmatch(r"(\w+)\{?(.*?)\}? (\S+)", line.removeprefix(prefix))
            assert found, line
            labels = ",".join(each for each in found[2].split(",") if not each.startswith(("model_name=", "engine=")))
            values[found[1] + (f"{{{labels}}}" if labels else "")] = float(found[3])
        return values

    def wait_until_idle(self) -> None:
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(value for name, value in self.metrics().items() if name in gauges))


class ServerOnPipe(Server):
    """Its log is a small pipe, which is read only until it is ready."""

    def __init__(self, *arguments: str | Path) -> None:
        command = [WINNOW, "serve", "--port", "0", *DEVICE, *SMALL, *arguments]
        self.process = subprocess.Popen(command, cwd=ROOT, env=environment(), stderr=subprocess.PIPE)
        assert self.process.stderr
        self.pipe = self.process.stderr
        found = next(filter(None, (re.search(rb"Listening on http://(.+):(\d+)\n", line) for line in self.pipe)))
        self.host, self.port = found[1].decode(), int(found[2])
        fcntl.fcntl(self.pipe, fcntl.F_SETPIPE_SZ, 4096)

    def __exit__(self, *_: object) -> None:
        with contextlib.closing(self.pipe):
            super().__exit__()

    def log(self) -> str:
        return ""

    def write_to_log(self, number: int) -> None:
        """XGrammar warns of this schema, once for each number."""
        schema = {"type": "json_schema", "style": "qwen_xml", "json_schema": {"$ref": f"{number:0150}"}}
        self.complete([5], max_tokens=1, response_format={"type": "structural_tag", "format": schema})
