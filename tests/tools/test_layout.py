"""The rules of docs/architecture.md on what may include what."""

import re

from harness import ROOT

SOURCE = ROOT / "src"
FOLDERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE)
INCLUDES = [
    (path.relative_to(SOURCE), included)
    for path in SOURCE.rglob("*")
    if path.suffix in {".h", ".cc", ".cuh", ".cu"}
    for included in re.findall(r'^#include ("[^"]+|<[^>]+)', path.read_text(encoding="utf-8"), re.MULTILINE)
]


def test_each_folder_uses_only_those_above_it():
    assert sorted(FOLDERS) == sorted(path.name for path in SOURCE.iterdir())
    own = [(path, included[1:]) for path, included in INCLUDES if included.startswith('"')]
    place = FOLDERS.index
    assert [(path, name) for path, name in own if place(name.split("/")[0]) > place(path.parts[0])] == []


def test_cuda_stays_in_its_two_folders():
    assert {path.parts[:2] for path, name in INCLUDES if name.startswith(("<cuda", "<cublas"))} <= {
        ("device", "cuda"),
        ("comm", "cuda"),
    }
