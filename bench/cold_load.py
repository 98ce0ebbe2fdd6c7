#!/usr/bin/env python3
"""Compares the rate at which `winnow serve` reads a checkpoint that is not in the page cache with the disk's own.

Usage: bench/cold_load.py FOLDER [--winnow PROGRAM] [FLAGS OF SERVE...]
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def evict(shards: list[Path]) -> None:
    for shard in shards:
        with shard.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sequential_seconds(shards: list[Path]) -> float:
    buffer = bytearray(16 << 20)
    start = time.monotonic()
    for shard in shards:
        with shard.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.monotonic() - start


def watch_load(command: list[str | Path]) -> list[tuple[float, int]]:
    """The bytes that the server had read from the disk at each time, until it was ready."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        log = server.stderr
        ready = threading.Event()

        def await_ready() -> None:
            if any("Listening on" in line for line in log):
                ready.set()

        threading.Thread(target=await_ready).start()
        start, samples = time.monotonic(), []
        while not ready.wait(0.02):
            if server.poll() is not None:
                sys.exit("the server failed; run it by hand to see why")
            read = Path(f"/proc/{server.pid}/io").read_text().partition("read_bytes:")[2].split()[0]
            samples.append((time.monotonic() - start, int(read)))
        server.terminate()
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--winnow", type=Path, default=ROOT / "build/winnow")
    options, flags = parser.parse_known_args()
    shards = sorted(options.folder.glob("*.safetensors"))
    size = sum(shard.stat().st_size for shard in shards)

    evict(shards)
    disk = size / sequential_seconds(shards)
    evict(shards)
    samples = watch_load([options.winnow, "serve", options.folder, "--port", "0", *flags])
    ready, read = samples[-1]
    if read < size / 2:
        sys.exit("this file system does not count its reads, or keeps its pages")
    # The middle of the load, so that opening the GPUs and warming them up do not count.
    first, last = (next(sample for sample in samples if sample[1] >= share * read) for share in (0.05, 0.95))
    rate = (last[1] - first[1]) / (last[0] - first[0])
    print(f"Sequential {disk / 1e9:.2f} GB/s; load {rate / 1e9:.2f} GB/s, or {rate / disk:.0%}")
    print(f"Read {read / size:.3f} times the {size / 1e9:.1f} GB, and was ready after {ready:.1f} s")


if __name__ == "__main__":
    main()
