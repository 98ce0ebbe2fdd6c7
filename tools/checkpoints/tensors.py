"""Safetensors files and their element types, with NumPy alone."""

import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray
Json = dict[str, Any]

# NumPy has no BF16 or FP8, so those are held as their bits. As a float type U8 is E8M0, the scale of MXFP4.
HOLDERS = dict(F32="<f4", F16="<f2", BF16="<u2", F8_E4M3="u1", U8="u1", I8="i1", I32="<i4", I64="<i8")
SHARD_BYTES = 1 << 30

_FP8_MAGNITUDES = [c * 2.0**-9 if c < 8 else (8 + c % 8) * 2.0 ** (c // 8 - 10) for c in range(127)] + [math.nan]
FP8_VALUES = np.array(_FP8_MAGNITUDES + [-value for value in _FP8_MAGNITUDES], np.float32)


class Tensor(NamedTuple):
    dtype: str
    data: Array

    def floats(self) -> Array:
        if self.dtype == "BF16":
            return (self.data.astype(np.uint32) << 16).view(np.float32)
        if self.dtype == "U8":
            return (self.data.astype(np.uint32) << 23).view(np.float32)
        return FP8_VALUES.take(self.data) if self.dtype == "F8_E4M3" else self.data.astype(np.float32)


def minifloat_codes(values: Array, bits: int, fraction_bits: int, largest: float) -> Array:
    """Clamps, then rounds to nearest even: E4M3 is (8, 3, 448) and E2M1 is (4, 1, 6)."""
    bias, dropped = 2 ** (bits - fraction_bits - 2) - 1, 23 - fraction_bits
    magnitude = np.minimum(np.abs(values), np.float32(largest))
    # Adding a power of two whose last place is the small type's makes the hardware round.
    exponent = np.maximum(magnitude.view(np.uint32) >> 23, 128 - bias)
    steps = (magnitude + ((exponent + dropped) << 23).view(np.float32)).view(np.uint32).astype(np.uint8)
    codes = ((exponent - (128 - bias)).astype(np.uint8) << fraction_bits) + steps
    return codes | np.signbit(values).view(np.uint8) << (bits - 1)


def rounded(values: Array, dtype: str) -> Tensor:
    """To a float type, to nearest even. E8M0 takes only powers of two."""
    values = np.asarray(values, np.float32)
    if dtype == "U8":
        return Tensor(dtype, (values.view(np.uint32) >> 23).astype(np.uint8))
    if dtype == "BF16":
        bits = values.view(np.uint32)
        return Tensor(dtype, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16))
    return Tensor(dtype, minifloat_codes(values, 8, 3, 448) if dtype == "F8_E4M3" else values.astype(HOLDERS[dtype]))


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Maps every shard in the folder."""
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        file = np.asarray(np.memmap(path, np.uint8, "r"))
        start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        for name, entry in json.loads(file[8:start].tobytes()).items():
            if name != "__metadata__":
                first, last = entry["data_offsets"]
                data = file[start + first : start + last].view(HOLDERS[entry["dtype"]])
                tensors[name] = Tensor(entry["dtype"], data.reshape(entry["shape"]))
    return tensors


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    header: Json = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, (dtype, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": data.shape, "data_offsets": [offset, offset + data.nbytes]}
        offset += data.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(tensor.data).data)


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size >= SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.data.nbytes
    yield shard


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes shards side by side as they fill, then their index."""
    weight_map: dict[str, str] = {}
    total = 0
    with ThreadPoolExecutor() as pool:
        writes = []
        for number, shard in enumerate(_shards(tensors), 1):
            file = f"model-{number:05}.safetensors"
            weight_map |= dict.fromkeys(shard, file)
            total += sum(tensor.data.nbytes for tensor in shard.values())
            writes.append(pool.submit(write_shard, folder / file, shard))
        for write in writes:
            write.result()
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
