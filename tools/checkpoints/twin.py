"""Lays a small GLM model out at a large one's sizes, so that it computes the same function.

Every vector is held as several copies. Each copy has an order, signs and a power-of-two factor of its own, which the
matrix that reads it undoes. That matrix also weighs the copies by shares that add up to 1. The shares are large and
mostly cancel, so that one copy out of place changes the result by far more than rounding does.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from architectures import draft_prefix, list_tensors
from formats import Assignment
from quantize import WHOLE
from tensors import Array, Json
from tiling import Axis, Tiling

WIDTHS = ("hidden_size", "q_lora_rank", "intermediate_size", "moe_intermediate_size")
MULTIPLIED = (*WIDTHS, "num_attention_heads", "num_experts_per_tok")
SIZES = (*MULTIPLIED, "n_routed_experts", "vocab_size")

# The largest latent in each of GLM-5.2's first eight layers, and in any of its layers. The MTP layer gets the last.
LATENT_PEAKS = (0.048, 0.022, 0.037, 0.10, 0.024, 0.035, 0.047, 0.033, 5.2)
PEAK_OVER_NORM = 3.8  # The tiny model's largest latent, over the largest weight of its norm.

# The head has no bias to keep the added tokens improbable. So one channel of one copy of the residual stream holds a
# positive constant, too small for anything else to notice, to which those tokens give a huge negative weight.
CONSTANT = 2.0**-20
PADDING_WEIGHT = -(2.0**34)

DECOY_WEIGHTS = 2  # Different ones in a layer.
DECOY_BIAS = -2  # From a real expert's. No score makes up for it.


def twin_config(small: Json, like: Json) -> Json:
    if small["model_type"] != "glm_moe_dsa" or small.get("n_group", 1) != 1 or small["num_attention_heads"] % 2:
        raise ValueError(
            "only a glm_moe_dsa model with one group of experts and an even number of heads can be widened"
        )
    if missing := [key for key in SIZES if key not in like]:
        raise ValueError(f"the config to imitate has no {missing[0]}")
    for key in MULTIPLIED:
        if like[key] <= 0 or like[key] % small[key]:
            raise ValueError(f"{key} must be a multiple of the model's {small[key]}, but is {like[key]}")
    experts = small["n_routed_experts"] * like["num_experts_per_tok"] // small["num_experts_per_tok"]
    least = dict(hidden_size=2 * small["hidden_size"], vocab_size=small["vocab_size"], n_routed_experts=experts)
    for key, size in least.items():
        if like[key] < size:
            raise ValueError(f"{key} must be at least {size}, but is {like[key]}")
    return small | {key: like[key] for key in SIZES} | {"num_key_value_heads": like["num_attention_heads"]}


class Twin:
    """`matrices` and `vectors` have every tensor of the wide model. `read` gives the small model's."""

    def __init__(self, small: Json, wide: Json, read: Callable[[str], Array], schemes: Assignment, seed: int) -> None:
        self.matrices: dict[str, Tiling] = {}
        self.vectors: dict[str, Array] = {}
        self._small, self._wide, self._read, self._names = small, wide, read, list_tensors(small)
        self._random = np.random.default_rng(seed)
        groups = {module: scheme.group for module, scheme in schemes.items() if scheme}

        # Copies can have factors of different sizes only where they do not share a scale.
        self._varied = all(rows != WHOLE for rows, _ in groups.values())
        self._stream = self._copies("hidden_size")
        self._constant = int(np.abs(self._stream.factor).argmin())
        self._written = self._stream.times(np.arange(len(self._stream.source)) != self._constant)
        self._final = self._refactored(self._stream, "hidden_size")
        self._add_ends()
        layers = small["num_hidden_layers"]
        for layer in range(layers + small.get("num_nextn_predict_layers", 0)):
            prefix = f"model.layers.{layer}."
            self._varied = all(WHOLE not in group for module, group in groups.items() if module.startswith(prefix))
            self._add_attention(prefix, LATENT_PEAKS[-1] if layer == layers else LATENT_PEAKS[layer % 8])
            self._add_feed_forward(prefix)
        if small.get("num_nextn_predict_layers"):
            self._add_draft_ends(draft_prefix(small))

    def _count(self, key: str) -> int:
        return self._wide[key] // self._small[key]

    def _shuffled(self, size: int, run: int) -> Axis:
        """With random signs. An XOR keeps together every aligned group of a power of two, as quantisation needs."""
        source = np.arange(size) ^ self._random.integers(math.gcd(size, run))
        return Axis(source, self._random.choice(np.array([-1, 1], np.float32), size))

    def _refactored(self, copies: Axis, key: str) -> Axis:
        """With new signs and factors. The mean square of the factors is 1, so an RMS norm sees no difference."""
        fives, rest = divmod(self._count(key), 5)
        sizes = [2, 0.5, 0.5, 0.5, 0.5] * fives + [1] * rest if self._varied else [1] * self._count(key)
        signs = self._random.choice([-1, 1], len(copies.source))
        return Axis(
            copies.source, (signs * self._random.permutation(sizes).repeat(self._small[key])).astype(np.float32)
        )

    def _copies(self, key: str) -> Axis:
        size = self._small[key]
        return self._refactored(Axis.join(*(self._shuffled(size, 1 << 30) for _ in range(self._count(key)))), key)

    def _shares(self, count: int) -> Array:
        base = [1.0] if count % 2 else [0.5, 0.5]
        sizes = self._random.choice([0.5, 0.25] if self._varied else base, (count - len(base)) // 2)
        return self._random.permutation([*base, *sizes, *-sizes])

    def _reader(self, copies: Axis, key: str) -> Axis:
        """The columns of a matrix that takes these copies."""
        return copies.times(self._shares(self._count(key)).repeat(self._small[key]) / copies.factor**2)

    def _stream_reader(self, copies: Axis) -> tuple[Axis, Array]:
        """Those columns, and factors by which another copy takes over the share of the constant's channel."""
        reader, boost = self._reader(copies, "hidden_size"), np.ones(len(copies.source), np.float32)
        shares = reader.factor * copies.factor
        others = np.setdiff1d(np.flatnonzero(copies.source == copies.source[self._constant]), self._constant)
        needed = 1 + shares[self._constant] / shares[others]
        boost[others[np.abs(needed).argmin()]] = needed[np.abs(needed).argmin()]
        return reader, boost

    def _add(self, module: str, rows: Axis | None, cols: Axis, source: str | None = None) -> None:
        name = f"{source or module}.weight"
        self.matrices[f"{module}.weight"] = Tiling(name, rows or Axis.cycle(self._names[name][0]), cols)

    def _add_norm(self, module: str, before: Axis, after: Axis) -> Array:
        name = f"{module}.weight"
        self.vectors[name] = after.take(self._read(name)) / before.factor
        return self.vectors[name]

    def _add_stream_norm(self, module: str, before: Axis) -> Axis:
        """Returns the columns of the matrices that read it."""
        after = self._refactored(before, "hidden_size")
        reader, boost = self._stream_reader(after)
        self._add_norm(module, before, after.times(boost))[self._constant] = 1
        return reader

    def _set(self, module: str, rows: slice, value: float) -> None:
        """In the constant's column."""
        name = f"{module}.weight"
        self.matrices[name] = replace(self.matrices[name], entries=((rows, self._constant, value),))

    def _add_ends(self) -> None:
        tokens = Axis.cycle(self._small["vocab_size"], self._wide["vocab_size"])
        self._add("model.embed_tokens", tokens, self._written)
        self._set("model.embed_tokens", slice(None), CONSTANT)
        self._add_norm("model.norm", self._stream, self._final)[self._constant] = 1
        reader, boost = self._stream_reader(self._final)
        self._add("lm_head", tokens, reader.times(boost))
        self._set("lm_head", slice(self._small["vocab_size"], None), PADDING_WEIGHT)

    def _add_draft_ends(self, prefix: str) -> None:
        embedding = self._add_stream_norm(prefix + "enorm", self._stream)
        state = self._add_stream_norm(prefix + "hnorm", self._final).shifted(self._small["hidden_size"])
        self._add(prefix + "eh_proj", self._written, Axis.join(embedding, state))
        self._set(prefix + "eh_proj", slice(self._constant, self._constant + 1), 1)
        self._add_norm(prefix + "shared_head.norm", self._stream, self._final)[self._constant] = 1

    def _add_attention(self, layer: str, latent_peak: float) -> None:
        x, prefix = self._add_stream_norm(layer + "input_layernorm", self._stream), layer + "self_attn."
        projected = self._copies("q_lora_rank")
        normed = self._refactored(projected, "q_lora_rank")
        query_latent = self._reader(normed, "q_lora_rank")
        self._add(prefix + "q_a_proj", projected, x)
        self._add_norm(prefix + "q_a_layernorm", projected, normed)

        latent = Axis.cycle(self._small["kv_lora_rank"])
        peak = PEAK_OVER_NORM * np.abs(self._read(prefix + "kv_a_layernorm.weight")).max()
        shrink = 2.0 ** round(math.log2(latent_peak / peak))
        self._add(prefix + "kv_a_proj_with_mqa", None, x)
        self._add_norm(prefix + "kv_a_layernorm", latent, latent.times(shrink))

        queries, keys_and_values, values = self._heads()
        self._add(prefix + "q_b_proj", queries, query_latent)
        self._add(prefix + "kv_b_proj", keys_and_values, latent.times(1 / shrink))
        self._add(prefix + "o_proj", self._written, values)

        if prefix + "indexer.wk.weight" in self._names:
            for module, cols in (("wq_b", query_latent), ("wk", x), ("weights_proj", x)):
                self._add(f"{prefix}indexer.{module}", None, cols)
            for name in (prefix + "indexer.k_norm.weight", prefix + "indexer.k_norm.bias"):
                self.vectors[name] = self._read(name)

    def _heads(self) -> tuple[Axis, Axis, Axis]:
        """The rows of q_b_proj and kv_b_proj, and the columns of o_proj.

        Blocks of FP8 straddle two heads of kv_b_proj, so heads stay in pairs, and get their factors only in o_proj.
        """
        nope, rope, value = (self._small[key] for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        heads, copies = self._small["num_attention_heads"], self._count("num_attention_heads")
        shares = [list(self._shares(copies)) for _ in range(heads)]
        queries, keys_and_values, values = [], [], []
        for pair in self._random.permutation(np.arange(0, heads, 2).repeat(copies)):
            for head in (pair, pair + 1):
                key_order, value_order = self._shuffled(nope, 64), self._shuffled(value, 64)
                queries.append(Axis.join(key_order, Axis.cycle(rope).shifted(nope)).shifted(head * (nope + rope)))
                keys_and_values.append(Axis.join(key_order, value_order.shifted(nope)).shifted(head * (nope + value)))
                values.append(value_order.times(shares[head].pop()).shifted(head * value))
        return Axis.join(*queries), Axis.join(*keys_and_values), Axis.join(*values)

    def _add_mlp(self, prefix: str, source: str, width: str, x: Axis, weight: float = 1) -> None:
        inner = self._copies(width)
        self._add(prefix + "gate_proj", Axis(inner.source, np.ones_like(inner.factor)), x, source + "gate_proj")
        self._add(prefix + "up_proj", inner, x, source + "up_proj")
        self._add(prefix + "down_proj", self._written, self._reader(inner, width).times(weight), source + "down_proj")

    def _add_feed_forward(self, layer: str) -> None:
        x, prefix = self._add_stream_norm(layer + "post_attention_layernorm", self._stream), layer + "mlp."
        if prefix + "gate.weight" not in self._names:
            return self._add_mlp(prefix, prefix, "intermediate_size", x)
        if self._small["n_shared_experts"] != 1:
            raise ValueError("only a model with one shared expert can be widened")
        self._add_mlp(prefix + "shared_experts.", prefix + "shared_experts.", "moe_intermediate_size", x)

        # An expert's copies have its score, so they are chosen together, and normalising divides its weight among them.
        count, copies = self._small["n_routed_experts"], self._count("num_experts_per_tok")
        # One expert does little of a model's work, so these shares are larger still.
        shares = ([1] if copies % 2 else [2, -1]) + [4, -4] * ((copies - 1) // 2)
        weights = np.concatenate([self._random.permutation(shares) for _ in range(count)])
        weights *= copies if self._small["norm_topk_prob"] else 1
        order = self._random.permutation(self._wide["n_routed_experts"])
        real, decoys = order[: count * copies], order[count * copies :]
        sources = self._random.integers(count, size=len(order))
        sources[real] = np.arange(count).repeat(copies)

        def expert(index: int) -> str:
            return f"{prefix}experts.{index}."

        for index, weight in zip([*real, *decoys[:DECOY_WEIGHTS]], [*weights, *[-copies] * DECOY_WEIGHTS]):
            self._add_mlp(expert(index), expert(sources[index]), "moe_intermediate_size", x, weight)
        for number, index in enumerate(decoys):
            for part in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
                self.matrices[expert(index) + part] = self.matrices[expert(decoys[number % DECOY_WEIGHTS]) + part]

        is_decoy, bias = np.isin(np.arange(len(order)), decoys), prefix + "gate.e_score_correction_bias"
        self._add(prefix + "gate", Axis(sources, np.where(is_decoy, -1, 1).astype(np.float32)), x)
        self.vectors[bias] = self._read(bias)[sources] + np.float32(DECOY_BIAS) * is_decoy
