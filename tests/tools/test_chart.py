"""bench/chart.py and bench/throughput.py."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from harness import ROOT


def step(ms, floor_ms, command="winnow bench step"):
    return dict(command=command, device="GPU", ms_per_step=ms, floor_bytes=floor_ms * 4e9, read_gb_per_s=4000)


def test_each_decode_step_lies_at_its_time_and_its_floor(tmp_path):
    results = {
        "Small & quick": step(2, 1),
        "Prefill": step(400, 10, "winnow bench step --prefill"),
        "Too large": {"command": "winnow bench step", "error": "It does not fit"},
        "Large": step(20, 5),
    }
    (tmp_path / "results.json").write_text(json.dumps(results))
    subprocess.run([sys.executable, ROOT / "bench/chart.py", "results.json", "chart.svg"], cwd=tmp_path, check=True)

    chart = ElementTree.parse(tmp_path / "chart.svg")
    labels = {text.text: float(text.attrib["x"]) for text in chart.iterfind("{*}text")}
    dots = [float(circle.attrib["cx"]) for circle in chart.iterfind("{*}circle")][2:]  # After the legend's.
    assert dots == pytest.approx([labels[f"{ms} ms"] for ms in (1, 2, 5, 20)], abs=0.6)
    assert {"Small & quick", "50%", "Large", "25%"} <= labels.keys()


def test_throughput_is_plotted_against_speed(tmp_path):
    """Every step takes as long as gives a sequence 10 tokens/s through 78 layers."""
    program = tmp_path / "winnow"
    program.write_text(f"#!/bin/sh\necho '{json.dumps(step(100 / 7.8, 50 / 7.8))}'\n")
    program.chmod(0o755)
    command = [sys.executable, ROOT / "bench/throughput.py", "results.json", "chart.svg", "--winnow", program]
    subprocess.run(command, cwd=tmp_path, check=True)

    assert list(json.loads((tmp_path / "results.json").read_text())) == [str(2**power) for power in range(11)]
    chart = ElementTree.parse(tmp_path / "chart.svg")
    texts = list(chart.iterfind("{*}text"))
    across = {text.text: float(text.attrib["x"]) for text in texts if text.attrib["text-anchor"] == "middle"}
    up = {text.text: float(text.attrib["y"]) - 4 for text in texts if text.attrib["x"] == "62"}
    second = list(chart.iterfind("{*}circle"))[-10].attrib
    assert (float(second["cx"]), float(second["cy"])) == pytest.approx((across["10"], up["20"]), abs=0.6)
