"""What happens around a server: a pause, a log that nobody reads, a checkpoint that changes."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import (
    DEVICE,
    ENDLESS,
    MODEL,
    PATIENCE,
    ROOT,
    SMALL,
    WINNOW,
    ServerOnPipe,
    environment,
    events,
    pause,
    wait_until,
)

SERVE = (WINNOW, "serve", "--port", "0", *DEVICE, *SMALL)


@pytest.mark.parametrize("layout", ["-tp 2 --device-ids 0,0", "-tp 2 -pp 2 --device-ids 0,0,0,0"])
def test_a_pause_is_no_stall(serve, layout):
    server = serve(MODEL, *layout.split(), "--stall-timeout", "2", "--idle-timeout", "2", "--max-model-len", "32K")
    with contextlib.closing(server.send("/v1/completions", ENDLESS | {"stream": True})) as connection:
        stream = events(connection.getresponse())
        for _ in range(2):
            assert all("error" not in next(stream) for _ in range(20))
            pause(3, server)
        assert all("error" not in next(stream) for _ in range(100))
    assert server.fetch("/health")[0] == 200


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "not read"])
def test_a_log_that_is_not_read_holds_up_nothing(closes):
    with ServerOnPipe(MODEL) as server:
        if closes:
            server.pipe.close()
        for number in range(40):
            server.write_to_log(number)
        if not closes:
            server.pipe.read1(4096)
            server.write_to_log(40)
            assert b"lines were lost" in server.pipe.readline()


@pytest.mark.parametrize(("keeps_size", "cause"), [(False, "was cut short"), (True, "has changed")])
def test_a_shard_that_changes_while_it_loads(tmp_path, keeps_size, cause):
    """The engine reads generation_config.json after the shards' headers. As a pipe, it says when to go on."""
    model = shutil.copytree(ROOT / MODEL, tmp_path / "model")
    shard, gate = model / "model-00001-of-00002.safetensors", model / "generation_config.json"
    gate.unlink()
    os.mkfifo(gate)
    command = [*SERVE, model, "--generation-config", "vllm"]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: shard.name in Path(f"/proc/{process.pid}/maps").read_text())
            with gate.open("w") as pipe:
                size = shard.stat().st_size
                os.truncate(shard, size - 2 if keeps_size else size // 2)
                os.truncate(shard, size if keeps_size else size // 2)
                pipe.write("{}")
            log = process.communicate(timeout=PATIENCE)[1]
        finally:
            process.kill()
    assert (process.returncode, f"{shard.name} {cause}" in log) == (1, True), log
