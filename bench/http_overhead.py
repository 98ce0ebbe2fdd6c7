#!/usr/bin/env python3
"""Checks that a token through the HTTP server takes at most 3% and 30 us more than a greedy `winnow bench step`.

Usage: bench/http_overhead.py RESULTS.json [--winnow PROGRAM] [--model FOLDER] [--context TOKENS]
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workloads import ROOT

LAYERS = 10
OUTPUT_TOKENS = 256
SAMPLINGS = {"greedy": "--temperature 0", "top-p 0.95": "--temperature 1 --top-p 0.95"}


def write_model(source: Path, folder: Path) -> None:
    """The source's first layers, and the bundled tokenizer with words enough that every token has text to send."""
    config = json.loads((source / "config.json").read_text())
    config["num_hidden_layers"] = min(config["num_hidden_layers"], LAYERS)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads((ROOT / "models/tiny-glm-dsa/tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    taken = {*vocabulary.values(), *(token["id"] for token in tokenizer["added_tokens"])}
    vocabulary |= {f"Ġword{token}": token for token in range(config["vocab_size"]) if token not in taken}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@contextlib.contextmanager
def serve(winnow: Path, model: list[str]) -> Iterator[str]:
    """Gives the server's URL."""
    flags = "--host 127.0.0.1 --port 0 --max-num-seqs 8"
    with tempfile.NamedTemporaryFile("a+") as log:
        server = subprocess.Popen([winnow, "serve", *model, *flags.split()], stderr=log)
        try:
            while not (listening := re.search(r"Listening on (\S+)\n", Path(log.name).read_text())):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(0.05)
                    sys.exit(Path(log.name).read_text())
            yield listening[1]
        finally:
            server.terminate()
            server.wait()


def run(winnow: Path, *arguments: str) -> str:
    done = subprocess.run([winnow, *arguments], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def time_requests(winnow: Path, url: str, context: int, sampling: str, record: Path) -> Any:
    """Three, one after another, whose middle tokens are at that context. They share their prompt but for its end."""
    prompts = f"--random-prefix-len {context - OUTPUT_TOKENS // 2 - 8} --random-input-len 8 --num-prompts 3"
    load = f"--random-output-len {OUTPUT_TOKENS} --max-concurrency 1 --repeats 1 --num-warmups 0"
    flags = f"--base-url {url} {prompts} {load} {sampling}".split()
    run(winnow, "bench", "serve", *flags, "--result-filename", str(record))
    return json.loads(record.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--winnow", type=Path, default=ROOT / "build/winnow")
    parser.add_argument("--model", type=Path, default=ROOT / "bench/glm-5.2-int4-int8mix", help="for its config.json")
    parser.add_argument("--context", type=int, default=8192)
    options = parser.parse_args()
    if not options.winnow.is_file():
        parser.error(f"there is no {options.winnow}; ./run --version builds it")
    if not (options.model / "config.json").is_file():
        parser.error(f"there is no config.json in {options.model}")
    if options.context < OUTPUT_TOKENS:
        parser.error(f"--context must be at least {OUTPUT_TOKENS}")

    winnow, context = options.winnow.resolve(), options.context
    with tempfile.TemporaryDirectory() as folder:
        write_model(options.model, Path(folder))
        model = [folder, "--load-format", "dummy"]
        step = json.loads(run(winnow, "bench", "step", *model, "--context", str(context), "--json"))
        with serve(winnow, model) as url:
            record = Path(folder, "record.json")
            served = {name: time_requests(winnow, url, context, flags, record) for name, flags in SAMPLINGS.items()}
    options.results.write_text(json.dumps({"step": step, **served}) + "\n")

    limit = 1.03 * step["ms_per_step"] + 0.030
    times = {name: result["summary"]["median_tpot_ms"]["median"] for name, result in served.items()}
    print(f"{'bench step':18}{step['ms_per_step']:7.3f} ms on {step['device']}, so the limit is {limit:.3f}")
    for name, ms in times.items():
        print(f"{'HTTP, ' + name:18}{ms:7.3f} ms, {(ms - step['ms_per_step']) * 1e3:+.0f} us")
    return int(max(times.values()) > limit)


if __name__ == "__main__":
    sys.exit(main())
