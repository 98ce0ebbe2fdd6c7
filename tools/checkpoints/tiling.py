"""Makes a large matrix of a small one's rows and columns, after quantisation, so that no value is rounded anew."""

from dataclasses import dataclass, replace

import numpy as np

from quantize import WHOLE, Quantized
from tensors import Array, Tensor, rounded


@dataclass(frozen=True, eq=False)
class Axis:
    """Entry i is the source's entry source[i] times factor[i], which is zero or a power of two of either sign."""

    source: Array
    factor: Array

    @staticmethod
    def cycle(period: int, length: int | None = None) -> "Axis":
        source = np.arange(length or period) % period
        return Axis(source, np.ones(len(source), np.float32))

    @staticmethod
    def join(*parts: "Axis") -> "Axis":
        return Axis(np.concatenate([part.source for part in parts]), np.concatenate([part.factor for part in parts]))

    def times(self, factor: Array | float) -> "Axis":
        return Axis(self.source, (self.factor * factor).astype(np.float32))

    def shifted(self, offset: int) -> "Axis":
        return Axis(self.source + offset, self.factor)

    def take(self, values: Array) -> Array:
        """Along the last dimension."""
        return values.take(self.source, -1) * self.factor

    def distinct(self) -> tuple["Axis", Array]:
        """Its different entries, and which of them each entry is."""
        keys = self.source.astype(np.int64) << 32 | self.factor.view(np.uint32)
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        return Axis(self.source[first], self.factor[first]), which

    def groups(self, side: int) -> "Axis":
        """The same for the scales of its groups of `side` entries."""
        starts = np.arange(0, len(self.source), len(self.source) if side == WHOLE else side)
        sources = np.zeros_like(self.source) if side == WHOLE else self.source // side
        sizes = np.abs(self.factor)
        groups = Axis(sources[starts], np.maximum.reduceat(sizes, starts))
        of = np.searchsorted(starts, np.arange(len(sizes)), "right") - 1
        if (sources != groups.source[of]).any() or ((sizes != groups.factor[of]) & (sizes != 0)).any():
            raise ValueError("this format's groups would mix weights that need different scales")
        return groups


@dataclass(frozen=True, eq=False)
class Tiling:
    source: str  # The small matrix's name.
    rows: Axis
    cols: Axis
    entries: tuple[tuple[slice, int, float], ...] = ()  # Rows of a column that get a value instead, unless quantised.

    def floats(self, values: Array, dtype: str) -> Tensor:
        rows, which = self.rows.distinct()
        lines = self.cols.take(values).take(rows.source, 0) * rows.factor[:, None]
        data = rounded(lines, dtype).data.take(which, 0)
        for span, col, value in self.entries:
            data[span, col] = rounded(np.array([value]), dtype).data
        return Tensor(dtype, data)

    def quantized(self, small: Quantized) -> Quantized:
        """Signs go into the codes, and powers of two into the scales."""
        scheme, (rows, which) = small.scheme, self.rows.distinct()
        codes = _signed(small, small.codes.take(self.cols.source, 1), self.cols.factor)
        codes = _signed(small, codes.take(rows.source, 0), rows.factor[:, None]).take(which, 0)

        row_groups, col_groups = self.rows.groups(scheme.group[0]), self.cols.groups(scheme.group[1])
        scales = col_groups.take(small.scales.floats()).take(row_groups.source, 0) * row_groups.factor[:, None]
        # FP8 scales already reach their largest value.
        excess = float(row_groups.factor.max() * col_groups.factor.max()) if scheme.scale_type == "F8_E4M3" else 1.0
        in_order = np.arange(codes.shape[1]) // (codes.shape[1] if scheme.group[1] == WHOLE else scheme.group[1])
        return replace(
            small,
            codes=codes,
            scales=rounded(scales / excess, scheme.scale_type),
            zero_points=small.zero_points.take(col_groups.source, 1).take(row_groups.source, 0),
            group_of=small.group_of.take(self.cols.source) if scheme.act_order else in_order,
            factor=small.factor * excess,
        )


def _signed(small: Quantized, codes: Array, factor: Array) -> Array:
    if (factor > 0).all():
        return codes
    scheme, top = small.scheme, np.uint8(1 << small.scheme.bits - 1)
    if not scheme.symmetric or scheme.signed_scales or scheme.act_order:
        raise ValueError("only codes that are symmetric, with groups in order, can change their signs")
    is_integer = scheme.code.startswith("int")
    negated = top - (codes - top) if is_integer else codes ^ top
    return np.where(factor == 0, top if is_integer else np.uint8(0), np.where(factor < 0, negated, codes))
