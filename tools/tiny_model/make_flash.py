"""Writes what transformers gives for the random GLM-5.3-Flash of tools/checkpoints, and for its MTP layer.

Usage: PYTHONPATH=tools/checkpoints python tools/tiny_model/make_flash.py tests/data/flash.json

With --true-sizes it does so for two layers of the real model's sizes, which takes 12 GB of memory.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random

import torch
from torch import Tensor
from transformers import Glm5NextConfig, Glm5NextForConditionalGeneration
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextAttention, Glm5NextTextMoE

from architectures import CONFIGS, draft_prefix, flash_at_true_sizes
from formats import FLASH_FORMATS, FORMATS, Format
from generate import Model, random_model, write_checkpoint
from generate import dequantized as stored_values
from make_expected import scores
from oracle import DraftCache, dequantized, stack_experts
from tensors import Json

SPARSE_TOKENS = 236  # Past index_topk.
DRAFT_STEPS = 3


class FlashOracle:
    """transformers loads the files itself. It ignores the MTP layer, which is put together here from its modules."""

    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "config.json").read_text())
        settings["text_config"]["pad_token_id"] = None
        config = Glm5NextConfig(**settings, vision_config={"depth": 0})
        self.model, report = Glm5NextForConditionalGeneration.from_pretrained(
            folder, config=config, dtype=torch.float32, attn_implementation="sdpa", output_loading_info=True
        )
        if missing := [name for name in report["missing_keys"] if not name.startswith("model.visual.")]:
            raise ValueError(f"the checkpoint lacks {missing}")
        self.trunk = self.model.model.language_model
        text = self.trunk.config
        prefix = draft_prefix(settings["text_config"] | {"model_type": settings["model_type"]})
        stored = {name.removeprefix(prefix): t for name, t in dequantized(folder).items() if name.startswith(prefix)}
        self.mtp = stack_experts(stored, text.n_routed_experts)
        self.attention, self.moe = Glm5NextTextAttention(text, 0).eval(), Glm5NextTextMoE(text).eval()
        for path, module in (("self_attn.", self.attention), ("mlp.", self.moe)):
            module.load_state_dict({name: self.mtp[path + name] for name in module.state_dict()})
        self.indexer, self.attention.indexer = self.attention.indexer, None

    def logprobs(self, ids: list[int]) -> Tensor:
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)

    def draft_logprobs(self, ids: list[int], steps: int) -> list[Tensor]:
        """As Oracle's. Later steps attend to the first one's keys, with its selection."""

        def norm(x: Tensor, name: str) -> Tensor:
            epsilon = self.trunk.config.rms_norm_eps
            return torch.nn.functional.rms_norm(x, x.shape[-1:], self.mtp[name + ".weight"], epsilon)

        count, cache, selection, out = len(ids) - 1, DraftCache(appends=False), None, []
        hidden = self.trunk(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
        for step in range(steps):
            embedded = self.trunk.embed_tokens(torch.tensor([ids[step + 1 :] + [0] * step]))
            if step == 0:
                embedded[0, 0] = 0
            x = torch.cat([norm(embedded, "enorm"), norm(hidden, "hnorm")], -1) @ self.mtp["eh_proj.weight"].T
            normed = norm(x, "input_layernorm")
            if selection is None:
                latent = self.attention.q_a_layernorm(self.attention.q_a_proj(normed))
                selection = self.indexer(normed, latent, torch.ones(1, count, dtype=torch.bool), None)
            x = x + self.attention(normed, None, cache, prev_topk_indices=selection)[0]
            hidden = norm(x + self.moe(norm(x, "post_attention_layernorm")), "shared_head.norm")
            out.append(self.model.lm_head(hidden)[0, : count - step].log_softmax(-1))
        return out


def oracle_of(model: Model, target: Format) -> FlashOracle:
    """With the values that the format stores, in FP32."""
    weights = stored_values(model, target)
    with tempfile.TemporaryDirectory() as folder:
        plain = replace(FORMATS["bf16"], float_type="F32")
        write_checkpoint(replace(model, read=weights.pop), plain, Path(folder))
        return FlashOracle(Path(folder))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--true-sizes", action="store_true")
    arguments = parser.parse_args()
    config = flash_at_true_sizes() if arguments.true_sizes else CONFIGS["glm-5.3-flash"]
    ids = Random(1).choices(range(config["vocab_size"]), k=config["index_topk"] + SPARSE_TOKENS)
    model = random_model(config)
    oracle = oracle_of(model, FORMATS["bf16"])
    drafts = [scores(rows, ids[step + 2 :]) for step, rows in enumerate(oracle.draft_logprobs(ids, DRAFT_STEPS))]
    case: Json = {"ids": ids, "logprobs": scores(oracle.logprobs(ids), ids[1:]), "draft_logprobs": drafts}
    if not arguments.true_sizes:
        dense = ids[: config["index_topk"] + config["index_kpool"]]
        case["formats"] = {
            name: scores(oracle_of(model, target).logprobs(dense), dense[1:]) for name, target in FLASH_FORMATS.items()
        }
    arguments.output.write_text(json.dumps(case, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
