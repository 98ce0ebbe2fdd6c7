"""A cache-aware router's view of the server, through ZeroMQ and typed MessagePack as vLLM's subscribers use them."""

import json
import random

import msgspec
import pytest
import zmq

from harness import DEVICE, MODEL, PATIENCE, THREE_DRAFTS, winnow

PAGE = 64
PROMPTS = [random.Random(seed).choices(range(1000), k=3 * PAGE + 8) for seed in range(4)]


class Event(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    pass


class BlockStored(Event):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str
    lora_name: str | None
    extra_keys: list[tuple[str] | None] | None = None
    lookahead_token_ids: list[list[int]] | None = None


class BlockRemoved(Event):
    block_hashes: list[int]
    medium: str


class AllBlocksCleared(Event):
    pass


class Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    data_parallel_rank: int | None = None


class Router:
    """Knows each block by its salt and all its tokens from the start."""

    def __init__(self):
        self.texts, self.tiers = {None: ()}, {"GPU": set(), "CPU": set()}

    def take(self, payload):
        for event in msgspec.msgpack.decode(payload, type=Batch).events:
            if isinstance(event, BlockStored):
                text = self.texts[event.parent_block_hash]
                assert len(event.token_ids) == event.block_size * len(event.block_hashes)
                for i, name in enumerate(event.block_hashes):
                    text += (*(event.extra_keys[i] or ()), *event.token_ids[i * PAGE : (i + 1) * PAGE])
                    assert self.texts.setdefault(name, text) == text
                    self.tiers[event.medium].add(name)
            elif isinstance(event, BlockRemoved):
                for name in event.block_hashes:
                    self.tiers[event.medium].remove(name)

    def cached(self, prompt, *media, salt=()):
        held = {self.texts[name] for medium in media for name in self.tiers[medium]}
        return next(end for end in range(0, len(prompt), PAGE) if (*salt, *prompt[: end + PAGE]) not in held)


@pytest.fixture
def context():
    context = zmq.Context()
    context.setsockopt(zmq.RCVTIMEO, PATIENCE * 1000)
    yield context
    context.destroy(linger=0)


def replay(context, endpoint, first):
    with context.socket(zmq.DEALER) as socket:
        socket.connect(endpoint)
        socket.send_multipart([b"", b"not a number"])
        socket.send_multipart([b"", first.to_bytes(8, "big")])
        return [frames[1:] for frames in iter(socket.recv_multipart, [b"", b"", b"\xff" * 8, b""])]


def test_a_router_that_follows_the_events_foresees_every_hit(serve, context, tmp_path_factory):
    subscriber = context.socket(zmq.SUB)
    subscriber.subscribe("kv@")
    port = subscriber.bind_to_random_port("tcp://127.0.0.1")
    replays = f"ipc://{tmp_path_factory.mktemp('kv')}/replay"
    config = dict(
        enable_kv_cache_events=True, endpoint=f"tcp://127.0.0.1:{port}", replay_endpoint=replays, topic="kv@a"
    )
    cache = "--num-gpu-blocks-override 5 --kv-offloading-size 0.002 --enable-prompt-tokens-details"  # Five host pages.
    server = serve(MODEL, *THREE_DRAFTS, *cache.split(), "--kv-events-config", json.dumps(config))
    router, messages, hits = Router(), [], []

    def catch_up():
        """A request that stores a page follows all the others' events."""
        marker = random.Random(len(messages) + 100).choices(range(1000), k=PAGE + 1)
        server.complete(marker, max_tokens=1)
        while not router.cached(marker, "GPU"):
            subscriber.poll(10)  # It subscribes only while it is in a call.
            for message in replay(context, replays, len(messages)):
                assert message[:2] == [b"kv@a", len(messages).to_bytes(8, "big")]
                messages.append(message)
                router.take(message[2])

    for number, salt in [(0, ()), (0, ()), (1, ()), (0, ()), (0, ("a",)), (2, ()), (3, ()), (0, ()), (3, ())]:
        catch_up()
        foreseen = router.cached(PROMPTS[number], "GPU", "CPU", salt=salt)
        from_host = foreseen - router.cached(PROMPTS[number], "GPU", salt=salt)
        before = server.metrics()["external_prefix_cache_hits_total"]
        reply = server.complete(PROMPTS[number], max_tokens=1, cache_salt="".join(salt))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == foreseen
        assert server.metrics()["external_prefix_cache_hits_total"] - before == from_host
        hits.append((foreseen, from_host))
    catch_up()
    assert hits[1] == (3 * PAGE, 0) and hits[3][1] > 0 and hits[4] == hits[7] == (0, 0)
    assert msgspec.msgpack.decode(messages[0][2], type=Batch).events == [AllBlocksCleared()]

    live = subscriber.recv_multipart()  # It may have joined late.
    assert live in messages
    for message in messages[messages.index(live) + 1 :]:
        assert subscriber.recv_multipart() == message


def test_events_are_off_unless_they_are_enabled():
    result = winnow("plan", MODEL, "--device", "cpu", "--kv-events-config.topic", "a")
    assert "--kv-events-config has no effect" in result.stderr


def test_verify_publishes_none_for_the_line_of_a_server(tmp_path):
    config = json.dumps({"enable_kv_cache_events": True, "endpoint": f"ipc://{tmp_path}/no/such/folder"})
    flags = ("--max-tokens", "1", "--hf-overrides.num_hidden_layers", "1", "--report", tmp_path / "report.json")
    result = winnow("verify", MODEL, *DEVICE, *flags, "--kv-events-config", config)
    assert result.returncode == 0, result.stderr
