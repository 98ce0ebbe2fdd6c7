"""Rounds a matrix to codes and scales, and arranges them in tensors as each tool does."""

from dataclasses import dataclass

import numpy as np

from tensors import FP8_VALUES, Array, Tensor, minifloat_codes, rounded

WHOLE = -1  # As a side of a group.
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
NVFP4_RANGE = np.float32(6 * 448)
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The output in each nibble of a word.


@dataclass(frozen=True)
class Scheme:
    packing: str  # A key of PACKERS.
    code: str  # int4, int8, fp8 or fp4.
    group: tuple[int, int]  # Rows and columns.
    scale_type: str
    symmetric: bool = True
    act_order: bool = False  # Groups gather columns of like size, wherever they are.
    power_of_two: bool = False
    signed_scales: bool = False  # AutoRound maps a group's largest weight to the lowest code, whatever its sign.

    @property
    def bits(self) -> int:
        return int(self.code[-1])


@dataclass(frozen=True)
class Quantized:
    scheme: Scheme
    codes: Array  # [rows, cols] Unsigned.
    scales: Tensor  # [row groups, column groups]
    zero_points: Array  # Likewise. Only integers use them.
    group_of: Array  # [cols]
    factor: float

    def values(self) -> Array:
        def spread(table: Array) -> Array:
            rows = len(self.codes)
            return table.repeat(_side(self.scheme.group[0], rows), 0)[:rows, self.group_of]

        tables = {"fp8": FP8_VALUES, "fp4": FP4_VALUES}
        if self.scheme.code in tables:
            numbers = tables[self.scheme.code][self.codes]
        else:
            numbers = self.codes.astype(np.float32) - spread(self.zero_points)
        return numbers * spread(self.scales.floats()) * np.float32(self.factor)


def _side(group: int, whole: int) -> int:
    return whole if group == WHOLE else group


def quantize(weight: Array, scheme: Scheme) -> Quantized:
    """Rounds to nearest. Every step is exact or one IEEE operation, so all machines give the same codes."""
    rows, cols = weight.shape
    height, width = _side(scheme.group[0], rows), _side(scheme.group[1], cols)
    place = np.arange(cols)  # Of each column, once its group is gathered.
    if scheme.act_order:
        order = np.argsort(np.abs(weight).max(0), kind="stable")
        weight, place = weight.take(order, 1), np.argsort(order)
    if rows % height or cols % width:
        weight = np.pad(weight, ((0, -rows % height), (0, -cols % width)))
    groups = weight.reshape(-1, height, weight.shape[1] // width, width)
    high, low = (_extreme(groups, pick) for pick in (np.maximum, np.minimum))
    largest, middle, factor = np.maximum(high, -low), 2 ** (scheme.bits - 1), np.float32(1)

    if scheme.scale_type == "U8":
        ideal = largest / 6
    elif scheme.code == "fp4":
        factor = largest.max() / NVFP4_RANGE
        ideal = np.maximum(largest / (6 * factor), np.float32(2**-9))
    elif not scheme.symmetric:
        ideal = (high - low) / (2 * middle - 1)
    elif scheme.signed_scales:
        ideal = np.where(high > -low, -high, -low) / middle
    else:
        ideal = largest / (448 if scheme.code == "fp8" else middle - 1)
    ideal = np.where(np.abs(ideal) < 2**-24, np.float32(2**-24), ideal)  # F16 has nothing smaller.
    if scheme.power_of_two:
        fraction, exponent = np.frexp(ideal)
        ideal = np.ldexp(np.float32(1), exponent - (fraction == 0.5))
    scales = rounded(ideal, scheme.scale_type)

    step = scales.floats() * factor
    zero_points = np.full_like(step, middle) if scheme.symmetric else np.rint(-low / step).clip(0, 2 * middle - 1)
    scaled = groups / step[:, None, :, None]
    if scheme.code.startswith("int"):
        np.rint(scaled, out=scaled)
        scaled += zero_points[:, None, :, None]
        codes = scaled.clip(0, 2 * middle - 1, out=scaled).astype(np.uint8)
    else:
        codes = minifloat_codes(scaled, 8, 3, 448) if scheme.code == "fp8" else minifloat_codes(scaled, 4, 1, 6)
    codes = codes.reshape(weight.shape)[:rows, :cols]
    if scheme.act_order:
        codes = codes.take(place, 1)
    return Quantized(scheme, codes, scales, zero_points.astype(np.uint8), place // width, float(factor))


def _extreme(groups: Array, pick: np.ufunc) -> Array:
    """Of each group and zero."""
    lines = groups[:, 0] if groups.shape[1] == 1 else pick.reduce(groups, 1)
    return pick(pick.reduceat(lines.ravel(), np.arange(0, lines.size, lines.shape[2])), 0).reshape(lines.shape[:2])


def _bytes(codes: Array, bits: int) -> Array:
    return np.ascontiguousarray(codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4)


def _words(codes: Array, bits: int) -> Array:
    """Packs each row, with its first code lowest."""
    if spare := -codes.shape[1] % (32 // bits):
        codes = np.pad(codes, ((0, 0), (0, spare)))
    return _bytes(codes, bits).view(np.int32)


def _scalar(value: float, shape: tuple[int, ...] = ()) -> Tensor:
    return Tensor("F32", np.full(shape, value, np.float32))


def _block_fp8(q: Quantized) -> dict[str, Tensor]:
    return {"weight": Tensor("F8_E4M3", q.codes), "weight_scale_inv": q.scales}


# The activation scales are made up: with BF16 activations, applying one is a mistake that should show.
def _modelopt(q: Quantized) -> dict[str, Tensor]:
    if q.scheme.code == "fp8":
        scale = _scalar(q.scales.data.item())
        return {"weight": Tensor("F8_E4M3", q.codes), "weight_scale": scale, "input_scale": _scalar(0.01)}
    return {
        "weight": Tensor("U8", _bytes(q.codes, 4)),
        "weight_scale": q.scales,
        "weight_scale_2": _scalar(q.factor),
        "input_scale": _scalar(0.01),
    }


def _compressed(q: Quantized) -> dict[str, Tensor]:
    scheme, tensors = q.scheme, {"weight_scale": q.scales}
    if scheme.code == "fp8":
        return tensors | {"weight": Tensor("F8_E4M3", q.codes)}
    if scheme.code == "fp4":
        if scheme.scale_type != "U8":
            tensors |= {"weight_global_scale": _scalar(1 / q.factor, (1,)), "input_global_scale": _scalar(100, (1,))}
        return tensors | {"weight_packed": Tensor("U8", _bytes(q.codes, 4))}
    tensors["weight_packed"] = Tensor("I32", _words(q.codes, scheme.bits))
    tensors["weight_shape"] = Tensor("I64", np.array(q.codes.shape, np.int64))
    if not scheme.symmetric:
        tensors["weight_zero_point"] = Tensor("I32", _words(q.zero_points.T, scheme.bits).T)
    if scheme.act_order:
        tensors["weight_g_idx"] = Tensor("I32", q.group_of.astype(np.int32))
    return tensors


def _quark(q: Quantized) -> dict[str, Tensor]:
    return {"weight": Tensor("U8", _bytes(q.codes, 4)), "weight_scale": q.scales}


def _gptq_v2(q: Quantized) -> dict[str, Tensor]:
    return {
        "qweight": Tensor("I32", _words(q.codes, q.scheme.bits).T),
        "scales": Tensor(q.scales.dtype, q.scales.data.T),
        "qzeros": Tensor("I32", _words(q.zero_points.T, q.scheme.bits)),
        "g_idx": Tensor("I32", q.group_of.astype(np.int32)),
    }


def _gptq(q: Quantized) -> dict[str, Tensor]:
    tensors = _gptq_v2(q)
    ones = 0x11111111 if q.scheme.bits == 4 else 0x01010101
    return tensors | {"qzeros": Tensor("I32", tensors["qzeros"].data - ones)}


def _awq(q: Quantized) -> dict[str, Tensor]:
    def shuffled(table: Array) -> Tensor:
        eights = table.reshape(-1, 8, table.shape[1])[:, AWQ_ORDER]
        pairs = eights[:, ::2] | eights[:, 1::2] << 4
        return Tensor("I32", _words(pairs.reshape(-1, table.shape[1]).T, 8))

    scales = Tensor(q.scales.dtype, q.scales.data.T)
    return {"qweight": shuffled(q.codes), "scales": scales, "qzeros": shuffled(q.zero_points)}


def _w4afp8(q: Quantized) -> dict[str, Tensor]:
    return {"weight": Tensor("I8", _bytes((q.codes - 8) & 15, 4).view(np.int8)), "weight_scale_inv": q.scales}


PACKERS = {
    "fp8": _block_fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed,
    "quark": _quark,
    "gptq": _gptq,
    "gptq_v2": _gptq_v2,
    "awq": _awq,
    "w4afp8": _w4afp8,
}


def pack(quantized: Quantized) -> dict[str, Tensor]:
    """By the last part of each tensor's name."""
    return PACKERS[quantized.scheme.packing](quantized)
