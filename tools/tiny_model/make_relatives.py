"""Writes the values that an engine must reproduce on the tiny checkpoint's weights as GLM-5 and as DeepSeek-V3.2.

Each entry also says how to make its model: `config` is a merge patch for config.json, and `copies` gives the prefix of
some new tensors, then that of their source. DeepSeek's indexers also have their rotated rows reordered.

Usage: python tools/tiny_model/make_relatives.py CHECKPOINT_FOLDER OUTPUT_FILE SEED
"""

import json
import sys
from pathlib import Path
from random import Random

from torch import Tensor

from make_expected import Json, noisy_ids, scored_case
from oracle import Oracle, dequantized

# Both have an indexer in every layer, and later draft steps that select their own keys.
NO_SHARING = dict.fromkeys(
    ["indexer_types", "index_topk_freq", "index_skip_topk_offset", "index_share_for_mtp_iteration"]
)
# The last layer has none, so the one before it runs twice. An indexer alone would not suit that layer's queries.
LAST_LAYER = {"model.layers.3.": "model.layers.2."}

GLM_5: Json = {"config": NO_SHARING | {"head_dim": 64}, "copies": LAST_LAYER}

GLM_KEYS = ["rope_parameters", "rope_interleave", "indexer_rope_interleave", "head_dim", "mlp_layer_types"]
YARN = dict(type="yarn", factor=40, original_max_position_embeddings=4096, mscale=1, mscale_all_dim=1)
DEEPSEEK: Json = {
    "config": NO_SHARING
    | dict.fromkeys(GLM_KEYS)
    | dict(
        architectures=["DeepseekV32ForCausalLM"],
        model_type="deepseek_v32",
        max_position_embeddings=163840,
        rms_norm_eps=1e-6,
        rope_theta=8e6,
        rope_scaling=YARN,
        n_group=2,
        topk_group=1,
        quantization_config={"scale_fmt": "ue8m0"},
    ),
    "copies": LAST_LAYER
    | {"model.layers.4.embed_tokens.": "model.embed_tokens.", "model.layers.4.shared_head.head.": "lm_head."},
}


def split_pairs(weight: Tensor) -> Tensor:
    """Moves each head's rows 2i and 2i + 1 to i and i + 32, so that half-split RoPE turns the trained pairs."""
    order = [*range(0, 64, 2), *range(1, 64, 2), *range(64, 128)]
    return weight.unflatten(0, (-1, 128))[:, order].flatten(0, 1)


def relative_oracle(folder: Path, recipe: Json) -> Oracle:
    weights = dequantized(folder)
    for new, source in recipe["copies"].items():
        weights |= {new + name.removeprefix(source): t for name, t in weights.items() if name.startswith(source)}
    if recipe["config"].get("model_type") == "deepseek_v32":
        rotated = ("indexer.wq_b.weight", "indexer.wk.weight", "indexer.k_norm.weight", "indexer.k_norm.bias")
        weights |= {name: split_pairs(t) for name, t in weights.items() if name.endswith(rotated)}
    return Oracle(folder, weights, **recipe["config"])


def main() -> None:
    relatives, rng = {}, Random(int(sys.argv[3]))
    for name, recipe in {"glm-5": GLM_5, "deepseek-v3.2": DEEPSEEK}.items():
        oracle = relative_oracle(Path(sys.argv[1]), recipe)
        relatives[name] = recipe | {"scored": [scored_case(oracle, noisy_ids(oracle, rng, n)) for n in (120, 500)]}
    Path(sys.argv[2]).write_text(json.dumps(relatives) + "\n")


if __name__ == "__main__":
    main()
