"""The rules of docs/internals/architecture.md on what may include what, and C++'s on names."""

import collections
import re

from harness import ROOT

SOURCE = ROOT / "src"
FOLDERS = re.findall(
    r"^\| `(\w+)/` \|", (ROOT / "docs/internals/architecture.md").read_text(encoding="utf-8"), re.MULTILINE
)
TEXTS = {
    path.relative_to(SOURCE): path.read_text(encoding="utf-8")
    for path in SOURCE.rglob("*")
    if path.suffix in {".h", ".cc", ".cuh", ".cu"}
}
INCLUDES = [
    (path, included) for path, text in TEXTS.items() for included in re.findall(r'(?m)^#include ("[^"]+|<[^>]+)', text)
]


def test_each_folder_uses_only_those_above_it():
    assert sorted(FOLDERS) == sorted(path.name for path in SOURCE.iterdir())
    own = [(path, included[1:]) for path, included in INCLUDES if included.startswith('"')]
    place = FOLDERS.index
    assert [(path, name) for path, name in own if place(name.split("/")[0]) > place(path.parts[0])] == []


def test_cuda_stays_in_its_two_folders():
    assert {path.parts[:2] for path, name in INCLUDES if name.startswith(("<cuda", "<cutlass", "<cute"))} <= {
        ("device", "cuda"),
        ("comm", "cuda"),
    }


def test_the_docs_links_lead_somewhere():
    def anchors(path):
        titles = re.findall(r"(?m)^#+ (.+)", path.read_text(encoding="utf-8"))
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert broken == []


def test_no_two_types_have_one_name():
    """The linker would silently give both the same destructor."""
    homes = collections.defaultdict(set)
    for path, text in TEXTS.items():
        scope = []
        for line in text.splitlines():
            if opened := re.fullmatch(r"namespace ?([\w:]*) \{", line):
                scope.append(opened[1] or str(path))
            elif line.startswith("}  // namespace"):
                scope.pop()
            elif defined := re.match(r"(?:struct|class|enum class) (?:alignas\(\w+\) )?([\w:]+)[^;]* \{", line):
                homes["::".join([*scope, defined[1]])].add(path)
    assert len(homes) > 100
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
