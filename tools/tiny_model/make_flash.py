"""Writes what transformers gives for the random GLM-5.3-Flash of tools/checkpoints, and for its MTP layer.

Usage: PYTHONPATH=tools/checkpoints python tools/tiny_model/make_flash.py tests/data/flash.json
"""

import json
import sys
import tempfile
from pathlib import Path
from random import Random

import torch
from torch import Tensor
from transformers import Glm5NextConfig, Glm5NextForConditionalGeneration
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextAttention, Glm5NextTextMoE

from architectures import CONFIGS, draft_prefix
from formats import FORMATS
from generate import random_model, write_checkpoint
from make_expected import scores
from oracle import DraftCache, dequantized, stack_experts

LENGTH = 300  # Most of it is past index_topk.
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


@torch.no_grad()
def main() -> None:
    config = CONFIGS["glm-5.3-flash"]
    ids = Random(1).choices(range(config["vocab_size"]), k=LENGTH)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(random_model(config), FORMATS["bf16"], Path(folder))
        oracle = FlashOracle(Path(folder))
    drafts = [scores(rows, ids[step + 2 :]) for step, rows in enumerate(oracle.draft_logprobs(ids, DRAFT_STEPS))]
    case = {"ids": ids, "logprobs": scores(oracle.logprobs(ids), ids[1:]), "draft_logprobs": drafts}
    Path(sys.argv[1]).write_text(json.dumps(case, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
