"""Tiny configs of each architecture, and the tensors that a config implies, under their published names."""

import json
from pathlib import Path

from tensors import Json

Shapes = dict[str, tuple[int, ...]]

_COMMON = dict(
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=4,
    num_attention_heads=4,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    max_position_embeddings=32768,
    tie_word_embeddings=False,
    eos_token_id=[1000, 1004, 1006],
)
_SPARSE = _COMMON | dict(
    num_key_value_heads=4,
    q_lora_rank=128,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    index_head_dim=128,
    index_topk=32,
    first_k_dense_replace=1,
    moe_intermediate_size=128,
    n_routed_experts=8,
    n_shared_experts=1,
    num_experts_per_tok=2,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
    num_nextn_predict_layers=1,
)
_GLM = _SPARSE | dict(
    architectures=["GlmMoeDsaForCausalLM"],
    model_type="glm_moe_dsa",
    qk_nope_head_dim=192,
    v_head_dim=256,
    index_n_heads=32,
    n_group=1,
    topk_group=1,
)
_DENSE = _COMMON | dict(num_key_value_heads=2, head_dim=128)

CONFIGS: dict[str, Json] = {
    "glm-5.2": _GLM
    | dict(rope_theta=8e6, indexer_types=["full", "full", "full", "shared"], index_share_for_mtp_iteration=True),
    "glm-5": _GLM | dict(rope_theta=1e6),
    "glm-5.3-flash": _GLM
    | dict(
        architectures=["Glm5NextForConditionalGeneration"],
        model_type="glm5_next",
        layer_types=["linear_attention", "deepseek_sparse_attention"] * 2,
        mlp_layer_types=["dense", "sparse", "sparse", "sparse"],
        linear_attn_config=dict(num_heads=4, head_dim=128, short_conv_kernel_size=4, gate_lower_bound=-5.0),
        qk_nope_head_dim=256,
        qk_rope_head_dim=0,
        index_topk=64,  # With fewer pools, rounding alone would move the logprobs as far as a mistake does.
        index_kpool=4,
        index_share_for_mtp_iteration=True,
        hc_mult=4,
        hc_eps=1e-6,
        hc_sinkhorn_iters=20,
        swiglu_limit=1.0,  # Low enough for random weights to reach.
    ),
    "deepseek-v3.2": _SPARSE
    | dict(
        architectures=["DeepseekV32ForCausalLM"],
        model_type="deepseek_v32",
        qk_nope_head_dim=128,
        v_head_dim=128,
        index_n_heads=64,
        n_group=2,
        topk_group=1,
        rope_theta=1e4,
        rope_scaling=dict(type="yarn", factor=8, original_max_position_embeddings=4096, mscale=1, mscale_all_dim=1),
    ),
    "mimo": _DENSE
    | dict(architectures=["MiMoForCausalLM"], model_type="mimo", rope_theta=64e4, num_nextn_predict_layers=1),
    "qwen2": _DENSE | dict(architectures=["Qwen2ForCausalLM"], model_type="qwen2", rope_theta=1e6),
    "llama": _DENSE | dict(architectures=["LlamaForCausalLM"], model_type="llama", rope_theta=1e4),
}


def _is_hybrid(config: Json) -> bool:
    return bool(config["model_type"] == "glm5_next")


def flattened(config: Json) -> Json:
    """With the keys of a multimodal model's text_config as its own."""
    return dict(config.get("text_config", {})) | {key: value for key, value in config.items() if key != "text_config"}


def nested(config: Json) -> Json:
    """As it is published."""
    if not _is_hybrid(config):
        return config
    outer = {key: config[key] for key in ("architectures", "model_type", "quantization_config") if key in config}
    inner = {key: value for key, value in config.items() if key not in outer}
    return outer | {"text_config": inner | {"model_type": "glm5_next_text"}}


def _prefix(config: Json) -> str:
    return "model.language_model." if _is_hybrid(config) else "model."


def draft_prefix(config: Json) -> str:
    layer = "mtp_layers.0." if config["model_type"] == "mimo" else f"layers.{config['num_hidden_layers']}."
    return _prefix(config) + layer


def flash_at_true_sizes() -> Json:
    """A layer of each kind and the MTP layer, with few experts and a small vocabulary."""
    real = Path(__file__).resolve().parents[2] / "bench/glm-5.3-flash-nvfp4/config.json"
    tiny = CONFIGS["glm-5.3-flash"]
    layers = {key: tiny[key][:2] for key in ("layer_types", "mlp_layer_types")}
    kept = {key: tiny[key] for key in ("vocab_size", "eos_token_id", "n_routed_experts", "first_k_dense_replace")}
    config = tiny | flattened(json.loads(real.read_text())) | layers | kept
    return config | dict(num_hidden_layers=2, num_key_value_heads=64, swiglu_limit=1.5)


def is_projection(tensor: str) -> bool:
    """Whether it is a matrix that may be quantised."""
    module, _, last = tensor.rpartition(".")
    kept = ("norm", ".mlp.gate", ".weights_proj", "_conv1d", ".b_proj")
    return last == "weight" and (".self_attn." in module or ".mlp." in module) and not module.endswith(kept)


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def _weights(**shapes: tuple[int, ...]) -> Shapes:
    return {f"{module}.weight": shape for module, shape in shapes.items()}


def _mlp(hidden: int, width: int) -> Shapes:
    return _weights(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def _experts(config: Json) -> Shapes:
    hidden, count, width = config["hidden_size"], config["n_routed_experts"], config["moe_intermediate_size"]
    shapes = _weights(gate=(count, hidden)) | {"gate.e_score_correction_bias": (count,)}
    for expert in range(count):
        shapes |= _under(f"experts.{expert}.", _mlp(hidden, width))
    if shared := config["n_shared_experts"]:
        shapes |= _under("shared_experts.", _mlp(hidden, shared * width))
    return shapes


def _latent_attention(config: Json, indexer: bool) -> Shapes:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    latent, value = config["kv_lora_rank"], config["v_head_dim"]
    nope, rope = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    shapes = _weights(
        q_a_proj=(rank, hidden),
        q_a_layernorm=(rank,),
        q_b_proj=(heads * (nope + rope), rank),
        kv_a_proj_with_mqa=(latent + rope, hidden),
        kv_a_layernorm=(latent,),
        kv_b_proj=(heads * (nope + value), latent),
        o_proj=(hidden, heads * value),
    )
    if indexer:
        count, dim = config["index_n_heads"], config["index_head_dim"]
        parts = _weights(wq_b=(count * dim, rank), wk=(dim, hidden), k_norm=(dim,), weights_proj=(count, hidden))
        if pool := config.get("index_kpool"):
            parts |= dict(index_kpool_compress_gate=(dim, hidden), index_kpool_compress_ape=(pool, dim))
        shapes |= _under("indexer.", parts | {"k_norm.bias": (dim,)})
    return shapes


def _grouped_attention(config: Json) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * dim, config.get("num_key_value_heads", heads) * dim
    shapes = _weights(q_proj=(queries, hidden), k_proj=(keys, hidden), v_proj=(keys, hidden), o_proj=(hidden, queries))
    if config["model_type"] != "llama":
        shapes |= {"q_proj.bias": (queries,), "k_proj.bias": (keys,), "v_proj.bias": (keys,)}
    return shapes


def _delta_attention(config: Json) -> Shapes:
    hidden, sizes = config["hidden_size"], config["linear_attn_config"]
    heads, dim, taps = sizes["num_heads"], sizes["head_dim"], sizes["short_conv_kernel_size"]
    channels = heads * dim
    shapes = _weights(b_proj=(heads, hidden), o_norm=(dim,), o_proj=(hidden, channels))
    for part in "qkv":
        shapes |= _under(part, _weights(_proj=(channels, hidden), _conv1d=(channels, 1, taps)))
    for part in "fg":
        shapes |= _under(part, _weights(_a_proj=(dim, hidden), _b_proj=(channels, dim)))
    return shapes | dict(A_log=(heads,), dt_bias=(channels,))


def _hyper_connections(config: Json) -> Shapes:
    streams = config["hc_mult"]
    mixes = streams * (streams + 2)
    shapes: Shapes = dict(fn=(mixes, streams * config["hidden_size"]), base=(mixes,), scale=(3,))
    return _under("hc_attn_", shapes) | _under("hc_ffn_", shapes)


def _has_indexer(config: Json, layer: int) -> bool:
    if types := config.get("indexer_types"):
        return bool(types[layer] == "full")
    return bool(max(layer - config.get("index_skip_topk_offset", 2) + 1, 0) % config.get("index_topk_freq", 1) == 0)


def _layer(config: Json, layer: int) -> Shapes:
    hidden, draft = config["hidden_size"], layer == config["num_hidden_layers"]
    attention, mlp = {}, _mlp(hidden, config["intermediate_size"])
    if "kv_lora_rank" in config:
        attention = _latent_attention(config, draft or _has_indexer(config, layer))
        if draft or layer >= config["first_k_dense_replace"]:
            mlp = _experts(config)
    norms = _weights(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
    if _is_hybrid(config) and not draft:
        norms |= _hyper_connections(config)
        if config["layer_types"][layer] == "linear_attention":
            attention = _delta_attention(config)
    return norms | _under("self_attn.", attention or _grouped_attention(config)) | _under("mlp.", mlp)


def _draft_extras(config: Json) -> Shapes:
    hidden = config["hidden_size"]
    norm, join, table = (hidden,), (hidden, 2 * hidden), (config["vocab_size"], hidden)
    if config["model_type"] == "mimo":
        return _weights(token_layernorm=norm, hidden_layernorm=norm, final_layernorm=norm, input_proj=join)
    shapes = _weights(enorm=norm, hnorm=norm, eh_proj=join) | {"shared_head.norm.weight": norm}
    if config["model_type"] == "deepseek_v32":
        shapes |= {"embed_tokens.weight": table, "shared_head.head.weight": table}
    return shapes


def list_tensors(config: Json) -> Shapes:
    layers, table = config["num_hidden_layers"], (config["vocab_size"], config["hidden_size"])
    if 0 < len(config.get("indexer_types") or ()) < layers:
        raise ValueError(f"indexer_types must have an entry for each of the {layers} layers, or be null")
    shapes = _under(_prefix(config), _weights(embed_tokens=table, norm=table[1:]))
    if not config.get("tie_word_embeddings"):
        shapes |= _weights(lm_head=table)
    for layer in range(layers):
        shapes |= _under(f"{_prefix(config)}layers.{layer}.", _layer(config, layer))
    if config.get("num_nextn_predict_layers"):
        shapes |= _under(draft_prefix(config), _layer(config, layers) | _draft_extras(config))
    return shapes
