"""Several hosts, as processes on loopback. With a GPU they share it, and NCCL takes them for hosts of their own."""

import contextlib
import json
import shutil
import signal
import socket

import pytest

from harness import (
    ENDLESS,
    EXPECTED,
    MODEL,
    PATIENCE,
    ROOT,
    THREE_DRAFTS,
    Process,
    Server,
    events,
    pause,
    wait_until,
    winnow,
)

HELLO = EXPECTED["chats"][0]
TEXT = EXPECTED["scored"][-1]["ids"][::3]  # Garbled, so that many drafts fail.
CRAMPED = ("--max-model-len", "192", "--num-gpu-blocks-override", "3", "--max-num-batched-tokens", "64")
SEEDED = {"seed": 5, "ignore_eos": True, "logprobs": 2}
HOT = SEEDED | {"prompt": TEXT[:10], "temperature": 3, "max_tokens": 16}
# The first three start on one page and need another. The last passes index_topk, and ends at the context's limit.
CROWD = [
    SEEDED | {"prompt": TEXT[:40], "max_tokens": 26, "temperature": 0, "echo": True},
    SEEDED | {"prompt": TEXT[40:80], "max_tokens": 26, "temperature": 1, "top_p": 0.9},
    SEEDED | {"prompt": TEXT[80:120], "max_tokens": 26, "temperature": 1.5, "frequency_penalty": 2},
    SEEDED | {"prompt": TEXT[:180], "max_tokens": None, "temperature": 2},
]


class Hosts(contextlib.ExitStack):
    def __init__(self, folders):
        super().__init__()
        self.folders = folders
        # Host 0 may listen on a port that is held like this, but the system gives it to nobody else.
        reserved = self.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        self.port = reserved.getsockname()[1]

    def start(self, kind, rank, *arguments, count=2, stages=1, group=1, model=MODEL):
        flags = f"--nnodes {count} --node-rank {rank} --master-port {self.port} -pp {count * stages} -tp {group}"
        flags += f" --device-ids {','.join('0' * stages * group)} --max-model-len 32K"
        host = kind(
            self.folders.mktemp("host"),
            *(model, *flags.split(), *["--headless"][:rank], *arguments),
            WINNOW_CLUSTER_KEY="k" * 32,
            NCCL_HOSTID=f"host{rank}",
            NCCL_SOCKET_IFNAME="lo",
            NCCL_IB_DISABLE="1",
        )
        self.callback(host.process.wait)
        self.callback(host.process.kill)
        return host

    def serve(self, *arguments, count=2, **layout):
        """Host 0 starts last."""
        others = [self.start(Process, rank, *arguments, count=count, **layout) for rank in range(1, count)]
        head = self.start(Server, 0, *arguments, count=count, **layout)
        wait_until(lambda: all("is ready" in other.log() for other in others))
        return head, *others


@pytest.fixture
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory) as started:
        yield started


def statuses(*hosts):
    return [host.process.wait(PATIENCE) for host in hosts]


@pytest.mark.parametrize(("count", "stages", "signalled"), [(2, 2, 0), (3, 1, 2)])
def test_hosts_give_one_ranks_output_and_stop_together(hosts, server, count, stages, signalled):
    cluster = hosts.serve(*THREE_DRAFTS, "--max-num-batched-tokens", "64", count=count, stages=stages)
    prompts = [HELLO["prompt_ids"], EXPECTED["scored"][-1]["ids"][:150]]
    fields = {"max_tokens": 30, "seed": 1, "temperature": 1.2, "frequency_penalty": 1, "logprobs": 2, "echo": True}
    for prompt in (*prompts, prompts):
        assert cluster[0].complete(prompt, **fields)["choices"] == server.complete(prompt, **fields)["choices"]
    assert cluster[0].metrics()["spec_decode_num_accepted_tokens_total"] > 0

    cluster[signalled].process.terminate()
    assert statuses(*cluster) == [0] * count


@pytest.fixture(scope="module", params=["tiny", "tiny-tp2", "glm", "deepseek", "mimo", "flash"])
def deployment(request, tmp_path_factory):
    """A model's flags, its layout on each host, and its answers to HOT and CROWD with no stages, drafts or graphs."""
    flags, layout = CRAMPED, {"model": MODEL, "group": 2 if request.param == "tiny-tp2" else 1}
    if config := json.loads((ROOT / "tests/data/random_models.json").read_text()).get(request.param):
        layout |= {"model": tmp_path_factory.mktemp("model"), "stages": 2 if request.param == "glm" else 1}
        (layout["model"] / "config.json").write_text(json.dumps(config))
        flags += ("--load-format", "dummy", "--tokenizer", MODEL)
    plain = f"-tp {layout['group']} --device-ids {','.join('0' * layout['group'])} --enforce-eager"
    with Server(tmp_path_factory.mktemp("server"), layout["model"], *flags, *plain.split()) as server:
        replies = [server.complete(**body) for body in (HOT, *CROWD)]
    assert replies[-1]["usage"]["total_tokens"] == 192
    return flags, layout, [reply["choices"] for reply in replies]


def answer_crowd(server):
    """Its first arrives while another request streams, and the rest once that has hung up."""
    with contextlib.ExitStack() as stack:

        def send(body):
            return stack.enter_context(contextlib.closing(server.send("/v1/completions", body)))

        quitter = send(HOT | {"max_tokens": None, "stream": True})
        next(events(quitter.getresponse()))
        first = send(CROWD[0])
        quitter.close()
        return [json.load(each.getresponse())["choices"] for each in (first, *map(send, CROWD[1:]))]


@pytest.mark.parametrize("drafting", ["0-drafts", "1-drafts", "1-waves", "3-drafts", "3-waves", "7-drafts", "7-waves"])
def test_drafts_and_traffic_change_no_output(hosts, deployment, drafting):
    flags, layout, expected = deployment
    depth, waves = int(drafting[0]), drafting.endswith("waves")
    if depth:
        config = {"num_speculative_tokens": depth, "adaptive": False, "waves": waves}
        flags += ("--speculative-config", json.dumps(config))
    head, other = hosts.serve(*flags, **layout)

    assert head.complete(**HOT)["choices"] == expected[0]
    if depth:
        metrics = head.metrics()
        assert 0 < metrics["spec_decode_num_accepted_tokens_total"] < metrics["spec_decode_num_draft_tokens_total"]
        assert (metrics["inter_token_latency_seconds_count"] == HOT["max_tokens"] - 1) == waves, "a step a token"

    def has_met_every_event():
        """A fast server can finish a request before the next arrives."""
        assert answer_crowd(head) == expected[1:]
        head.wait_until_idle()
        metrics = head.metrics()
        return metrics["num_preemptions_total"] and metrics['request_success_total{finished_reason="abort"}']

    wait_until(has_met_every_event)
    head.process.terminate()
    assert statuses(head, other) == [0, 0]


@pytest.mark.parametrize(("number", "reason"), [(signal.SIGKILL, "has gone"), (signal.SIGSTOP, "has been silent")])
def test_losing_a_host_fails_the_streams_the_health_check_and_the_process(hosts, number, reason):
    head, other = hosts.serve("--stall-timeout", "4")
    with contextlib.closing(head.send("/v1/completions", ENDLESS | {"stream": True})) as connection:
        stream = events(connection.getresponse())
        next(stream)
        other.process.send_signal(number)
        assert f"host 1 {reason}" in list(stream)[-1]["error"]["message"]
    assert head.fetch("/health")[0] == 503
    other.process.send_signal(signal.SIGCONT)
    assert statuses(head, other) == [1, -number if number == signal.SIGKILL else 1]


@pytest.mark.parametrize("paused", [(0, 1), (1,)], ids=["both for longer than the timeout", "one for less"])
def test_a_pause_does_not_end_them(hosts, paused):
    both = hosts.serve("--stall-timeout", "3" if len(paused) == 2 else "60")
    with contextlib.closing(both[0].send("/v1/completions", ENDLESS | {"stream": True})) as connection:
        stream = events(connection.getresponse())
        next(stream)
        pause(4 if len(paused) == 2 else 11, *(both[rank] for rank in paused))
        assert all("error" not in next(stream) for _ in range(200))
    assert both[0].complete([5], max_tokens=1)["choices"]


def test_losing_host_0_ends_the_others(hosts):
    head, other = hosts.serve()
    head.process.kill()
    assert statuses(other) == [1]
    assert "host 0 has gone" in other.log()


def test_differences_are_refused_by_name(hosts, tmp_path):
    edited = shutil.copytree(ROOT / MODEL, tmp_path / "model")
    shard = edited / "model-00001-of-00002.safetensors"
    data = bytearray(shard.read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    shard.write_bytes(data)
    head = hosts.start(Process, 0, "--kv-cache-dtype", "fp8")
    wait_until(lambda: "Waiting for the other hosts" in head.log())
    other = hosts.start(Process, 1, model=edited)
    assert statuses(head, other) == [1, 1]
    for host in (head, other):
        assert "--kv-cache-dtype: fp8_e4m3 on host 0, unset on host 1" in host.log()
        assert "the checkpoint's weights" in host.log()
        assert "config.json" not in host.log()


def test_a_signal_ends_the_wait_for_the_others(hosts):
    head = hosts.start(Process, 0)
    wait_until(lambda: "Waiting for the other hosts" in head.log())
    head.process.terminate()
    assert statuses(head) == [0]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nnodes 2 -pp 3", "multiple of --nnodes"),
        ("--nnodes 2 -pp 2 --node-rank 1", "--headless"),
        ("--headless", "--node-rank"),
        ("--headless --node-rank 1", "below --nnodes"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(hosts, flags, named):
    result = winnow("serve", MODEL, "--port", "0", "--master-port", str(hosts.port), *flags.split())
    assert result.returncode == 1
    assert named in result.stderr
