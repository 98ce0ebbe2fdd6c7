"""Trains the tiny GLM-DSA model with its MTP layer and writes it as a block-FP8 checkpoint.

Usage: python tools/tiny_model/train.py OUTPUT_FOLDER SECONDS

Attention is dense for the first part of training while each indexer learns to imitate it, then sparse.
"""

import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn

import corpus

os.environ["TOKENIZERS_PARALLELISM"] = "false"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, ROWS_PER_WORKER = (32, 1024, 9000) if DEVICE == "cuda" else (1, 256, 4)
VOCAB, HIDDEN, HEADS, Q_RANK, KV_RANK, NOPE, ROPE, VALUE = 1024, 256, 4, 128, 512, 192, 64, 256
INDEX_HEADS, INDEX_DIM, TOPK, EXPERTS, ACTIVE, EXPERT_DIM, DENSE_DIM = 32, 128, 128, 8, 2, 256, 512
THETA, EPS, ROUTED_SCALE = 8e6, 1e-5, 2.5
INDEXERS = ["full", "full", "full", "shared"]
DRAFT_WEIGHTS = (0.2, 0.1, 0.1)
SPECIAL = "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>".split()
MARKUP = [f"<{end}{tag}>" for tag in "think tool_call tool_response arg_key arg_value".split() for end in ("", "/")]
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = Path(__file__).resolve().parents[2] / "models/tiny-glm-dsa/chat_template.jinja"

KeysValues = tuple[Tensor, Tensor]


def train_tokenizer() -> Tokenizer:
    """Byte-level BPE that keeps every digit a token of its own."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT), "isolated"), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    rng, texts = Random(0), []
    for _ in range(3000):
        text = corpus.document(rng)
        for piece in SPECIAL + MARKUP + list("0123456789") + ["🌾", "北京", "上海", "Αθήνα"]:
            text = text.replace(piece, "\0")
        texts += text.split("\0")
    size = VOCAB - len(SPECIAL) - len(MARKUP) - 7  # spare embedding rows, as real checkpoints have
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in MARKUP])
    return tokenizer


def token_rows(job: tuple[str, int]) -> np.ndarray:
    tokenizer, rng = Tokenizer.from_str(job[0]), Random(job[1])
    rows = np.zeros((ROWS_PER_WORKER, LENGTH + 4), np.int16)
    for row in rows:
        ids: list[int] = []
        while len(ids) < len(row):
            ids += tokenizer.encode(corpus.document(rng)).ids
        row[:] = ids[: len(row)]
    return rows


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.Module):
    """Weights start uneven, so that an engine that skips or repeats a norm gives wrong answers."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(size) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weight, EPS)


def rotate(x: Tensor, turn: Tensor) -> Tensor:
    """Interleaved RoPE on [batch, heads, tokens, ROPE]; `turn` is [2, tokens, ROPE / 2]."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.cat([even * turn[0] - odd * turn[1], odd * turn[0] + even * turn[1]], -1).to(x.dtype)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq_b, self.wk = linear(Q_RANK, INDEX_HEADS * INDEX_DIM), linear(HIDDEN, INDEX_DIM)
        self.k_norm, self.weights_proj = nn.LayerNorm(INDEX_DIM, eps=1e-6), linear(HIDDEN, INDEX_HEADS)

    def forward(self, x: Tensor, latent: Tensor, turn: Tensor, rows: Tensor) -> Tensor:
        q = split_heads(self.wq_b(latent[:, rows]), INDEX_HEADS)
        k = self.k_norm(self.wk(x)).to(q.dtype)[:, None]
        q = torch.cat([rotate(q[..., :ROPE], turn[:, rows]), q[..., ROPE:]], -1)
        k = torch.cat([rotate(k[..., :ROPE], turn), k[..., ROPE:]], -1)
        dots = (q.flatten(1, 2) @ k[:, 0].mT).unflatten(1, (INDEX_HEADS, -1))
        weights = self.weights_proj(x[:, rows]).float().mT[..., None] * (INDEX_HEADS * INDEX_DIM) ** -0.5
        scores = (dots.float().relu() * weights).sum(1)
        return scores.masked_fill(torch.arange(LENGTH, device=x.device) > rows[:, None], -1e9)


class Attention(nn.Module):
    def __init__(self, indexed: bool) -> None:
        super().__init__()
        self.q_a_proj, self.q_a_layernorm = linear(HIDDEN, Q_RANK), Norm(Q_RANK)
        self.q_b_proj = linear(Q_RANK, HEADS * (NOPE + ROPE))
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = linear(HIDDEN, KV_RANK + ROPE), Norm(KV_RANK)
        self.kv_b_proj, self.o_proj = linear(KV_RANK, HEADS * (NOPE + VALUE)), linear(HEADS * VALUE, HIDDEN)
        self.indexer = Indexer() if indexed else None


class Mlp(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = linear(HIDDEN, size), linear(HIDDEN, size), linear(size, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Moe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.shared_experts = linear(HIDDEN, EXPERTS), Mlp(EXPERT_DIM)
        self.gate.register_buffer("e_score_correction_bias", torch.zeros(EXPERTS))
        self.experts = nn.ModuleList(Mlp(EXPERT_DIM) for _ in range(EXPERTS))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False) if DEVICE == "cuda" else function


@compiled
def queries(
    norm: Norm, a_proj: nn.Linear, a_norm: Norm, b_proj: nn.Linear, h: Tensor, turn: Tensor
) -> tuple[Tensor, ...]:
    x = norm(h)
    latent = a_norm(a_proj(x))
    q = split_heads(b_proj(latent), HEADS)
    return x, latent, torch.cat([q[..., :NOPE], rotate(q[..., NOPE:], turn)], -1)


@compiled
def keys_values(a_proj: nn.Linear, a_norm: Norm, b_proj: nn.Linear, x: Tensor, turn: Tensor) -> KeysValues:
    latent, k_rope = a_proj(x).split([KV_RANK, ROPE], -1)
    k, v = split_heads(b_proj(a_norm(latent)), HEADS).split([NOPE, VALUE], -1)
    return torch.cat([k, rotate(k_rope[:, None], turn).expand(-1, HEADS, -1, -1)], -1), v.contiguous()


@compiled
def mixture(moe: Moe, x: Tensor) -> tuple[Tensor, Tensor]:
    scores = moe.gate(x).float().sigmoid()
    chosen = torch.zeros_like(scores).scatter(-1, (scores + moe.gate.e_score_correction_bias).topk(ACTIVE).indices, 1.0)
    weights = scores * chosen / (scores * chosen).sum(-1, keepdim=True) * ROUTED_SCALE
    gate, up = (F.linear(x, torch.cat([getattr(e, n).weight for e in moe.experts])) for n in ("gate_proj", "up_proj"))
    hidden = ((F.silu(gate) * up).unflatten(-1, (EXPERTS, -1)) * weights[..., None]).flatten(-2)
    routed = F.linear(hidden, torch.cat([e.down_proj.weight for e in moe.experts], 1))
    return routed + moe.shared_experts(x), chosen.mean((0, 1))


index_scores = compiled(Indexer.forward)


class Pass:
    """What the layers of one forward pass share: the current selection and the indexers' lessons."""

    def __init__(self, sparse: bool) -> None:
        self.sparse, self.mask = sparse, None
        self.rows = torch.randperm(LENGTH, device=DEVICE)[: LENGTH // 4]
        self.lessons: list[tuple[Tensor, list[Tensor]]] = []

    def select(self, indexer: Indexer, x: Tensor, latent: Tensor, turn: Tensor) -> None:
        self.lessons.append((index_scores(indexer, x.detach(), latent.detach(), turn, self.rows), []))
        if self.sparse:
            with torch.no_grad():
                scores = index_scores(indexer, x.detach(), latent.detach(), turn, torch.arange(LENGTH, device=DEVICE))
                picked = torch.zeros_like(scores, dtype=torch.bool).scatter(
                    -1, scores.topk(TOPK, sorted=False).indices, True
                )
                self.mask = picked.tril()[:, None]

    @torch.no_grad()
    def observe(self, q: Tensor, k: Tensor) -> None:
        dots = (q[:, :, self.rows] @ k.mT).float() * (NOPE + ROPE) ** -0.5
        future = torch.arange(LENGTH, device=DEVICE) > self.rows[:, None]
        self.lessons[-1][1].append(dots.masked_fill(future, -1e9).softmax(-1).mean(1))

    def indexer_loss(self) -> Tensor:
        return sum(
            F.kl_div(s.log_softmax(-1), sum(seen) / len(seen), reduction="none").sum(-1).mean()
            for s, seen in self.lessons
        )


class Layer(nn.Module):
    def __init__(self, indexed: bool, dense: bool) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(HIDDEN), Attention(indexed)
        self.post_attention_layernorm, self.mlp = Norm(HIDDEN), Mlp(DENSE_DIM) if dense else Moe()

    def forward(self, h: Tensor, turn: Tensor, state: Pass, kv: KeysValues | None = None) -> tuple[Tensor, KeysValues]:
        a = self.self_attn
        x, latent, q = queries(self.input_layernorm, a.q_a_proj, a.q_a_layernorm, a.q_b_proj, h, turn)
        if kv is None:
            kv = keys_values(a.kv_a_proj_with_mqa, a.kv_a_layernorm, a.kv_b_proj, x, turn)
            if a.indexer:
                state.select(a.indexer, x, latent, turn)
            state.observe(q, kv[0])
        mixed = F.scaled_dot_product_attention(q, *kv, attn_mask=state.mask, is_causal=state.mask is None)
        h = h + a.o_proj(mixed.transpose(1, 2).flatten(2))
        x = self.post_attention_layernorm(h)
        if isinstance(self.mlp, Mlp):
            return h + self.mlp(x), kv
        out, self.load = mixture(self.mlp, x)
        return h + out, kv


class Model(nn.Module):
    """Parameter names are the checkpoint's."""

    def __init__(self) -> None:
        super().__init__()
        draft = Layer(indexed=True, dense=False)
        draft.enorm, draft.hnorm, draft.eh_proj = Norm(HIDDEN), Norm(HIDDEN), linear(2 * HIDDEN, HIDDEN)
        draft.shared_head = nn.ModuleDict({"norm": Norm(HIDDEN)})
        layers = nn.ModuleList([*(Layer(kind == "full", i == 0) for i, kind in enumerate(INDEXERS)), draft])
        self.model = nn.ModuleDict(
            {"embed_tokens": nn.Embedding(VOCAB, HIDDEN), "layers": layers, "norm": Norm(HIDDEN)}
        )
        self.lm_head = linear(HIDDEN, VOCAB)
        angles = torch.arange(LENGTH + 4.0)[:, None] * THETA ** (-torch.arange(0, ROPE, 2) / ROPE)
        self.register_buffer("turn", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, ids: Tensor, sparse: bool) -> Tensor:
        """Returns the next-token loss, one loss a draft step, and the indexers' loss."""
        *layers, draft = self.model.layers
        state, h = Pass(sparse), self.model.embed_tokens(ids[:, :LENGTH])
        for layer in layers:
            h, _ = layer(h, self.turn[:, :LENGTH].clone(), state)
        outputs, kv = [self.model.norm(h)], None
        for step in range(len(DRAFT_WEIGHTS)):  # later steps read the first step's keys and selection
            embedded = self.model.embed_tokens(ids[:, step + 1 : step + 1 + LENGTH])
            h = draft.eh_proj(torch.cat([draft.enorm(embedded), draft.hnorm(outputs[-1])], -1)).float()
            h, kv = draft(h, self.turn[:, step : step + LENGTH].clone(), state, kv)
            outputs.append(draft.shared_head.norm(h))
        losses = [
            F.cross_entropy(self.lm_head(h).flatten(0, 1), ids[:, ahead : ahead + LENGTH].flatten())
            for ahead, h in enumerate(outputs, 1)
        ]
        return torch.stack([*losses, state.indexer_loss()])


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum, batched over the matrices of one shape."""

    def __init__(self, matrices: list[nn.Parameter]) -> None:
        shapes = sorted({p.shape for p in matrices})
        super().__init__([{"params": [p for p in matrices if p.shape == s]} for s in shapes], {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            grads = torch.stack([p.grad for p in group["params"]])
            x = grads.lerp(group.setdefault("momentum", torch.zeros_like(grads)).lerp_(grads, 0.05), 0.95)
            tall = x.shape[1] > x.shape[2]
            x = (x.mT if tall else x).bfloat16()
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-9)
            for _ in range(5):
                gram = x @ x.mT
                x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
            update = (x.mT if tall else x).float() * (0.2 * max(x.shape[1:]) ** 0.5)
            torch._foreach_mul_(group["params"], 1 - 0.1 * group["lr"])
            torch._foreach_add_(group["params"], list(update), alpha=-group["lr"])


def train(model: Model, data: Tensor, seconds: float) -> None:
    matrices = [p for n, p in model.named_parameters() if "layers" in n and p.dim() == 2 and min(p.shape) > 32]
    others = [p for p in model.parameters() if all(p is not m for m in matrices)]
    optimizers = [Muon(matrices), torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.0, fused=True)]
    mix = torch.tensor([1, *DRAFT_WEIGHTS, 0.3], device=DEVICE)
    step, start, done = 0, time.time(), 0.0
    while done < 1:
        sparse = done > 0.3 or step == 0  # step 0 compiles both forms before the clock starts
        with torch.autocast(DEVICE, torch.bfloat16):
            losses = model(data[torch.randint(len(data), (BATCH,), device=DEVICE)].long(), sparse)
        (losses @ mix).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 2.5e-3 * min(step / 60, 1, (1.005 - done) / 0.45)
            optimizer.step()
            optimizer.zero_grad()
        for layer in model.model.layers[1:]:
            layer.mlp.gate.e_score_correction_bias -= 1e-3 * (layer.load - ACTIVE / EXPERTS).sign()
        step += 1
        start = time.time() if step == 2 else start
        done = (time.time() - start) / seconds if step > 2 else 0.0
        if step % 250 == 3 or done >= 1:
            print(f"step {step} {done:.0%} sparse={sparse}", [round(x, 4) for x in losses.tolist()], flush=True)


def to_block_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape
    blocks = F.pad(weight, (0, -columns % 128, 0, -rows % 128)).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scale).flatten(2).flatten(0, 1)[:rows, :columns]
    return codes.to(torch.float8_e4m3fn).contiguous(), scale[:, 0, :, 0].contiguous()


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def export(model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    shards: list[dict[str, Tensor]] = [{}, {}]
    plain = []
    for name, tensor in model.cpu().state_dict().items():
        shard = shards[any(f"layers.{i}." in name for i in (3, 4))]
        if "layers" in name and tensor.dim() == 2 and not any(n in name for n in ("gate.", "weights_proj", "eh_proj")):
            shard[name], shard[name + "_scale_inv"] = to_block_fp8(tensor)
        else:
            # Real router biases sit near 7. The offset changes no choice, unless an engine rounds it to bf16.
            shard[name] = tensor + 7 if name.endswith("correction_bias") else tensor.bfloat16()
            plain.append(name.removesuffix(".weight"))
    files = {f"model-0000{i}-of-00002.safetensors": shard for i, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        save_file(shard, folder / file, {"format": "pt"})
    size = sum(t.nbytes for shard in shards for t in shard.values())
    weight_map = {name: file for file, shard in files.items() for name in shard}
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map})
    stops = [tokenizer.token_to_id(t) for t in ("<|endoftext|>", "<|user|>", "<|observation|>")]
    config = dict(
        architectures=["GlmMoeDsaForCausalLM"], model_type="glm_moe_dsa", dtype="bfloat16", vocab_size=VOCAB,
        hidden_size=HIDDEN, hidden_act="silu", rms_norm_eps=EPS, tie_word_embeddings=False, attention_bias=False,
        eos_token_id=stops, pad_token_id=stops[0], max_position_embeddings=32768,
        num_hidden_layers=len(INDEXERS), num_nextn_predict_layers=1, index_share_for_mtp_iteration=True,
        num_attention_heads=HEADS, num_key_value_heads=HEADS, q_lora_rank=Q_RANK, kv_lora_rank=KV_RANK,
        head_dim=NOPE, qk_head_dim=NOPE + ROPE, qk_nope_head_dim=NOPE, qk_rope_head_dim=ROPE, v_head_dim=VALUE,
        rope_interleave=True, rope_parameters={"rope_theta": THETA, "rope_type": "default"},
        index_n_heads=INDEX_HEADS, index_head_dim=INDEX_DIM, index_topk=TOPK, indexer_rope_interleave=True,
        indexer_types=INDEXERS, index_topk_freq=4, index_skip_topk_offset=3,
        first_k_dense_replace=1, mlp_layer_types=["dense"] + ["sparse"] * 3, moe_layer_freq=1,
        intermediate_size=DENSE_DIM, moe_intermediate_size=EXPERT_DIM, n_routed_experts=EXPERTS, n_shared_experts=1,
        num_experts_per_tok=ACTIVE, n_group=1, topk_group=1, norm_topk_prob=True, routed_scaling_factor=ROUTED_SCALE,
        scoring_func="sigmoid", topk_method="noaux_tc", moe_router_dtype="float32",
        quantization_config=dict(
            quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128],
            modules_to_not_convert=plain,
        ),
    )  # fmt: skip
    write_json(folder / "config.json", config)
    write_json(
        folder / "generation_config.json", {"eos_token_id": stops, "temperature": 1.0, "top_p": 0.95, "do_sample": True}
    )
    ends = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **ends})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / CHAT_TEMPLATE.name).write_bytes(CHAT_TEMPLATE.read_bytes())


def main() -> None:
    folder, seconds = Path(sys.argv[1]), float(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = train_tokenizer()
    workers = max(1, (os.cpu_count() or 1) - 4)
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        rows = np.concatenate(pool.map(token_rows, [(tokenizer.to_str(), seed) for seed in range(1, workers + 1)]))
    print(f"{rows.size:,} tokens, vocabulary {tokenizer.get_vocab_size()}", flush=True)
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 32
    model = Model().to(DEVICE)
    train(model, torch.from_numpy(rows).to(DEVICE), seconds)
    export(model, tokenizer, folder)


if __name__ == "__main__":
    main()
