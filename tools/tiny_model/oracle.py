"""Runs a block-FP8 DSA checkpoint in float32 on transformers' own layers: the reference for expected values."""

import copy
import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer, DeepseekV32ForCausalLM, GlmMoeDsaForCausalLM

MODELS = {"glm_moe_dsa": GlmMoeDsaForCausalLM, "deepseek_v32": DeepseekV32ForCausalLM}


def dequantized(folder: Path) -> dict[str, Tensor]:
    stored = {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}
    weights = {name: t.float() for name, t in stored.items() if not name.endswith("_scale_inv")}
    for name, weight in weights.items():
        if (scale := stored.get(name + "_scale_inv")) is not None:
            weight *= scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    return weights


def stack_experts(weights: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    stacked = {name: t for name, t in weights.items() if not re.search(r"\.experts\.\d", name)}
    for prefix in {name.split(".experts.")[0] + ".experts" for name in weights if ".experts." in name}:
        gate, up, down = (
            torch.stack([weights[f"{prefix}.{e}.{part}_proj.weight"] for e in range(count)])
            for part in ("gate", "up", "down")
        )
        stacked[f"{prefix}.gate_up_proj"], stacked[f"{prefix}.down_proj"] = torch.cat([gate, up], 1), down
    return stacked


class DraftCache:
    """Stands in for transformers' cache, so that one pass runs a draft step for every row."""

    def __init__(self, appends: bool) -> None:
        self.appends = appends  # otherwise it keeps only the first step's keys
        self.kept: dict[str, Tensor] = {}

    def keep(self, name: str, new: Tensor) -> Tensor:
        if name not in self.kept:
            self.kept[name] = new
        elif self.appends:
            self.kept[name] = torch.cat([self.kept[name], new], -2)
        return self.kept[name]

    def update(self, keys: Tensor, values: Tensor, _: int) -> tuple[Tensor, Tensor]:
        return self.keep("keys", keys), self.keep("values", values)

    def update_indexer(self, keys: Tensor, _: int) -> Tensor:
        return self.keep("index", keys)


class Oracle:
    """`overrides` replace keys of config.json, and None removes one."""

    def __init__(self, folder: Path, weights: dict[str, Tensor] | None = None, **overrides: object) -> None:
        settings = json.loads((folder / "config.json").read_text()) | overrides | {"dtype": "float32"}
        settings = {key: value for key, value in settings.items() if value is not None and key != "quantization_config"}
        model_class = MODELS[settings["model_type"]]
        config = model_class.config_class(**settings, attn_implementation="sdpa", experts_implementation="eager")
        weights = stack_experts(weights or dequantized(folder), config.n_routed_experts)
        prefix = f"model.layers.{config.num_hidden_layers}."
        self.mtp = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
        self.model = model_class(config).eval().requires_grad_(False)
        self.model.load_state_dict({name: t for name, t in weights.items() if not name.startswith(prefix)})
        draft_config = copy.deepcopy(config)
        draft_config.indexer_types, draft_config.mlp_layer_types = ["full"], ["sparse"]
        self.draft_layer = type(self.model.model.layers[0])(draft_config, 0).eval().requires_grad_(False)
        self.draft_layer.load_state_dict({name: self.mtp[name] for name in self.draft_layer.state_dict()})
        for module in [*self.model.modules(), *self.draft_layer.modules()]:
            if hasattr(module, "variance_epsilon"):  # transformers fixes the latent norms' epsilon at 1e-6
                module.variance_epsilon = config.rms_norm_eps
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.stops = config.eos_token_id
        self.drafts_share_selection = settings.get("index_share_for_mtp_iteration", False)

    def chat_ids(self, messages: list[dict[str, object]], **options: object) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)

    def logprobs(self, ids: list[int]) -> Tensor:
        return self.model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)

    def greedy(self, ids: list[int], limit: int) -> list[int]:
        """The continuation, with its stop token."""
        out: list[int] = []
        cache, new = None, ids
        while len(out) < limit and not (out and out[-1] in self.stops):
            step = self.model(torch.tensor([new]), past_key_values=cache, use_cache=True)
            cache, new = step.past_key_values, [int(step.logits[0, -1].argmax())]
            out += new
        return out

    def draft_logprobs(self, ids: list[int], steps: int) -> list[Tensor]:
        """Entry s, row t: the prediction of ids[t + s + 2], given that the earlier drafts of row t were right."""
        trunk, count = self.model.model, len(ids) - 1

        def norm(x: Tensor, name: str) -> Tensor:
            return torch.nn.functional.rms_norm(x, x.shape[-1:], self.mtp[name + ".weight"], trunk.config.rms_norm_eps)

        layer, cache, out = copy.deepcopy(self.draft_layer), DraftCache(not self.drafts_share_selection), []
        hidden = trunk(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
        visible = torch.ones(count, count, dtype=torch.bool).tril()
        reused: dict[str, Tensor] = {}
        for step in range(steps):
            embedded = trunk.embed_tokens(torch.tensor([ids[step + 1 :] + [0] * step]))
            x = torch.cat([norm(embedded, "enorm"), norm(hidden, "hnorm")], -1) @ self.mtp["eh_proj.weight"].T
            turn = trunk.rotary_emb(x, torch.arange(count)[None] + step)
            result = layer(x, visible[None, None], past_key_values=cache, position_embeddings=turn, **reused)
            x = result if isinstance(result, Tensor) else result[0]  # GLM's layer also returns its selection
            if self.drafts_share_selection:
                layer.self_attn.indexer, reused = None, {"prev_topk_indices": result[1]}
            else:  # of each later step's keys, a row sees only its own
                visible = torch.cat([visible, torch.eye(count, dtype=torch.bool)], 1)
            hidden = norm(x, "shared_head.norm")
            out.append(self.model.lm_head(hidden)[0, : count - step].log_softmax(-1))
        return out
