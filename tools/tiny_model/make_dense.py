"""Writes the values that an engine must reproduce on tiny random Llama, Qwen2 and MiMo models.

The weights are not written. Each tensor is listed with its shape, mean and deviation, and its values follow from
RandomNormal of src/base/random.h, keyed by its place in the list.

Usage: python tools/tiny_model/make_dense.py OUTPUT_FILE
"""

import json
import sys
from pathlib import Path
from random import Random

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaForCausalLM, Qwen2ForCausalLM

from make_expected import Json, scores
from oracle import DraftCache

DRAFT_PREFIX = "model.mtp_layers.0."
DRAFT_NORMS = ("token_layernorm", "hidden_layernorm", "final_layernorm")
DRAFT_STEPS = 3
TOKENS = 150

COMMON: Json = dict(
    vocab_size=250, intermediate_size=192, num_hidden_layers=2, max_position_embeddings=256, rms_norm_eps=1e-5
)
LLAMA_3 = dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=64)
CONFIGS: dict[str, Json] = {
    "llama-3": dict(
        model_type="llama",
        hidden_size=192,
        num_attention_heads=3,
        num_key_value_heads=1,
        rope_theta=5e5,
        rope_scaling=LLAMA_3,
        tie_word_embeddings=True,
    ),
    "llama-2": dict(
        model_type="llama", hidden_size=128, num_attention_heads=2, rope_scaling=dict(type="linear", factor=2)
    ),
    "qwen2": dict(
        model_type="qwen2",
        hidden_size=128,
        num_attention_heads=14,
        num_key_value_heads=2,
        head_dim=64,
        rope_theta=1e6,
        rope_scaling=dict(type="yarn", factor=4, original_max_position_embeddings=128),
        sliding_window=16,
        use_sliding_window=False,
    ),
    "mimo": dict(
        model_type="mimo",
        hidden_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
        rope_theta=640000,
        attention_bias=True,
        num_nextn_predict_layers=1,
    ),
}


def random_normals(key: int, count: int) -> Tensor:
    def mix(x: np.ndarray) -> np.ndarray:
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x ^ (x >> 16)

    bits = mix(mix(np.arange(count, dtype=np.uint32)) + np.uint32(key))  # The key is the high half of the C++ one.
    sums = bits.view(np.uint8).reshape(-1, 4).sum(1).astype(np.float32)
    return torch.from_numpy((sums - np.float32(510)) * (np.float32(1) / np.float32(147.8)))


def describe(name: str, shape: list[int]) -> Json:
    """Norms are far from 1 and attention is sharp, so that a mistake in either shows."""
    if len(shape) == 1:
        mean, deviation = (0, 0.5) if name.endswith(".bias") else (1, 0.25)
    else:
        mean, deviation = 0, round((1.5 if "q_proj" in name else 1) * shape[1] ** -0.5, 4)
    return {"name": name, "shape": shape, "mean": mean, "deviation": deviation}


def values(key: int, tensor: Json) -> Tensor:
    normals = random_normals(key, int(np.prod(tensor["shape"]))).reshape(tensor["shape"])
    return (normals * tensor["deviation"] + tensor["mean"]).bfloat16().float()


class DenseOracle:
    """transformers has no MiMo. Its trunk is Qwen2, and its MTP layer is put together here around a Qwen2 layer."""

    def __init__(self, settings: Json) -> None:
        model_class = LlamaForCausalLM if settings["model_type"] == "llama" else Qwen2ForCausalLM
        arguments = {key: value for key, value in json.loads(json.dumps(settings)).items() if key != "model_type"}
        config = model_class.config_class(**arguments, attn_implementation="sdpa")
        self.model = model_class(config).eval().requires_grad_(False)
        parameters = dict(self.model.named_parameters())
        if settings.get("num_nextn_predict_layers"):
            trunk = self.model.model
            self.draft = type(trunk.layers[0])(config, 0)
            for name in DRAFT_NORMS:
                self.draft.add_module(name, type(trunk.norm)(config.hidden_size, config.rms_norm_eps))
            self.draft.input_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
            parameters |= dict(self.draft.eval().requires_grad_(False).named_parameters(DRAFT_PREFIX[:-1]))
        self.tensors = [describe(name, list(parameter.shape)) for name, parameter in parameters.items()]
        for key, (tensor, parameter) in enumerate(zip(self.tensors, parameters.values())):
            parameter.copy_(values(key, tensor))

    def logprobs(self, ids: list[int]) -> Tensor:
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)

    def draft_logprobs(self, ids: list[int]) -> list[Tensor]:
        """As Oracle.draft_logprobs."""
        trunk, draft, count = self.model.model, self.draft, len(ids) - 1
        before_norm: list[Tensor] = []
        with trunk.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0])):
            trunk(torch.tensor([ids[:-1]]), use_cache=False)
        state, cache, out = before_norm[0], DraftCache(appends=True), []
        visible = torch.ones(count, count, dtype=torch.bool).tril()
        for step in range(DRAFT_STEPS):
            positions = torch.arange(count)[None] + step
            embedded = trunk.embed_tokens(torch.tensor([ids[step + 1 :] + [0] * step])) * (positions > 0)[..., None]
            x = draft.input_proj(torch.cat([draft.hidden_layernorm(state), draft.token_layernorm(embedded)], -1))
            x = draft(x, visible[None, None], past_key_values=cache, position_embeddings=trunk.rotary_emb(x, positions))
            visible = torch.cat([visible, torch.eye(count, dtype=torch.bool)], 1)
            state = draft.final_layernorm(x)
            out.append(self.model.lm_head(state)[0, : count - step].log_softmax(-1))
        return out


def main() -> None:
    models, rng = {}, Random(0)
    for name, particular in CONFIGS.items():
        config = COMMON | particular
        oracle = DenseOracle(config)
        ids = [rng.randrange(config["vocab_size"]) for _ in range(TOKENS)]
        drafts = oracle.draft_logprobs(ids) if config.get("num_nextn_predict_layers") else []
        case = {
            "ids": ids,
            "logprobs": scores(oracle.logprobs(ids), ids[1:]),
            "draft_logprobs": [scores(rows, ids[step + 2 :]) for step, rows in enumerate(drafts)],
        }
        models[name] = {"config": config, "tensors": oracle.tensors, "scored": [case]}
    Path(sys.argv[1]).write_text(json.dumps(models) + "\n")


if __name__ == "__main__":
    main()
