"""Makes variants of a checkpoint that share its files."""

import json
from pathlib import Path

from tensors import Json, Tensor, write_json, write_shard

INDEX = "model.safetensors.index.json"


def linked_copy(source: Path, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    return folder


def read_json(path: Path) -> Json:
    return dict(json.loads(path.read_text(encoding="utf-8")))


def edit_json(path: Path, **changes: object) -> None:
    """None removes a key. A link is replaced, so that what it points to stays as it is."""
    edited = read_json(path) | changes
    path.unlink()
    write_json(path, {key: value for key, value in edited.items() if value is not None or key not in changes})


def put_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Adds or replaces them, in a shard of their own."""
    write_shard(folder / "extra.safetensors", tensors)
    weight_map = read_json(folder / INDEX)["weight_map"] | dict.fromkeys(tensors, "extra.safetensors")
    edit_json(folder / INDEX, weight_map=weight_map)
