"""Runs `winnow plan`, and tries the remedies that it offers."""

import functools
import json
import re

from harness import DEVICE, MODEL, winnow

GIB = 1 << 30


def plan(*arguments, **variables):
    result = winnow("plan", *arguments, "--json", **variables)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["fits"] else 1)
    if "host memory" not in (report["shortfall"] or ""):
        assert report["fits"] == all(rank["total_bytes"] <= rank["budget_bytes"] for rank in report["ranks"])
    return report


@functools.cache
def on_gpu():
    """Whether the servers under test run on one."""
    return not plan(MODEL, *DEVICE)["ranks"][0]["device"].startswith("CPU")


def column(report, name):
    return [rank[name] for rank in report["ranks"]]


def changed(arguments, change):
    """The command line that a user would make of a remedy."""
    arguments = list(arguments)
    for part in change.split(" and "):
        count, size = arguments[arguments.index("--gpus") + 1].split("x")
        if found := re.fullmatch(r"-pp (\d+) on (\d+) GPUs", part):
            arguments += ["-pp", found[1], "--gpus", f"{found[2]}x{size}"]
        elif found := re.match(r"(\d+) GiB of free GPU memory", part):
            arguments += ["--gpus", f"{count}x{found[1]}GiB"]
        elif found := re.match(r"(\d+) GiB of free host memory", part):
            arguments += ["--host-memory", f"{found[1]}GiB"]
        elif part.startswith("no "):
            at = arguments.index(part.removeprefix("no "))
            del arguments[at : at + 2]
        else:
            arguments += part.split()
    return arguments


def check_remedies(*arguments):
    """Returns their changes."""
    arguments = ("--host-memory", "64GiB", *arguments)  # This machine's would vary from one plan to the next.
    report = plan(*arguments)
    assert not report["fits"]
    for remedy in report["remedies"]:
        remedied = plan(*changed(arguments, remedy["change"]))
        assert (remedied["fits"], remedied["cache_tokens"]) == (True, remedy["cache_tokens"]), remedy
    return [remedy["change"] for remedy in report["remedies"]]
