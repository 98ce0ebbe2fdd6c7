"""Packs one small matrix in each format with that format's own library, and keeps the library's reading of it.

Usage: python tools/checkpoints/make_library_samples.py tests/data/library-samples

It needs PyTorch, compressed-tensors 0.16 (0.21 has no g_idx), auto-round, autoawq, nvidia-modelopt and amd-quark.
ModelOpt needs a PyTorch that still has torch.jit.script.
"""

import importlib.util
import json
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

Json = dict[str, Any]
Sample = tuple[Json, dict[str, Tensor], Tensor]  # quantization_config, the stored tensors and their values.

ROWS, COLS, GROUP = 32, 96, 32
LIBRARIES = ("compressed-tensors", "auto-round", "autoawq", "nvidia-modelopt", "amd-quark")


def weight() -> Tensor:
    """Rows differ in size and offset, so that scales and zero points differ too."""
    return (torch.randn(ROWS, COLS) + 0.5 * torch.randn(ROWS, 1)) * torch.rand(ROWS, 1).add(0.2) / 16


def shuffled_groups() -> Tensor:
    return (torch.randperm(COLS) // GROUP).int()


def compressed_tensors(container: str, scale_type: torch.dtype = torch.bfloat16, **settings: object) -> Sample:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme, dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, values = QuantizationArgs(**settings), weight()
    scheme, state = QuantizationScheme(targets=["Linear"], weights=args), {"weight": values}
    if args.actorder == "group":
        state["weight_g_idx"] = shuffled_groups()
        values = values[:, state["weight_g_idx"].argsort(stable=True)]
    height, width = args.block_structure or (ROWS if args.strategy == "tensor" else 1, args.group_size or COLS)
    groups = values.reshape(ROWS // height, height, COLS // width, width)
    if container.startswith("nvfp4"):
        state["weight_global_scale"] = generate_gparam(values.min(), values.max())
    scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, state.get("weight_global_scale"))
    if args.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    state |= {"weight_scale": scale.to(scale_type), "weight_zero_point": zero}

    compressor = BaseCompressor.get_value_from_registry(container)
    stored = compressor.compress(state, scheme)
    wide = stored | {"weight_scale": stored["weight_scale"].float()}
    if container.startswith("nvfp4"):  # Its `decompress` rounds to BF16.
        codes = unpack_fp4_from_uint8(stored["weight_packed"], ROWS, COLS, dtype=torch.float32)
        values = dequantize(codes, wide["weight_scale"], args=args, global_scale=stored["weight_global_scale"])
    elif container.startswith("mxfp4"):
        values = compressor.decompress(stored, scheme)["weight"]
    else:
        values = compressor.decompress(wide, scheme)["weight"]
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=container, quantization_status="compressed")
    return json.loads(config.model_dump_json()), stored, values


def integer_layer(bits: int, symmetric: bool) -> tuple[torch.nn.Linear, Tensor, Tensor | int]:
    """A layer that AutoRound has rounded, with its scales and zero points."""
    from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym

    values, scale, zero = (quant_tensor_sym if symmetric else quant_tensor_asym)(weight(), bits, GROUP)
    layer = torch.nn.Linear(COLS, ROWS, bias=False)
    layer.weight.data = values
    return layer, scale.reshape(ROWS, -1), zero.reshape(ROWS, -1) if isinstance(zero, Tensor) else zero


def auto_round(packing: str, bits: int, symmetric: bool, act_order: bool = False) -> Sample:
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    packed = dynamic_import_quant_linear_for_packing(packing, bits, GROUP, symmetric)(bits, GROUP, COLS, ROWS, False)
    packed.device = "cpu"
    packed.pack(*integer_layer(bits, symmetric), None, device="cpu")
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": bits, "group_size": GROUP}
    if act_order:
        packed.g_idx = shuffled_groups()
        config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "desc_act": True, "bits": bits}
    stored = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
    return config | {"group_size": GROUP, "sym": symmetric}, stored, packed.float()(torch.eye(COLS)).T


def awq(packer: str) -> Sample:
    # The package's own __init__ would import every model that it knows, and all that those need.
    if "awq" not in sys.modules and (package := importlib.util.find_spec("awq")):
        sys.modules["awq"] = importlib.util.module_from_spec(package)
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM as AutoRoundLinear
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scale, zero = integer_layer(4, symmetric=packer == "auto-round")
    config: Json = {"quant_method": packer, "bits": 4, "group_size": GROUP}
    if isinstance(zero, Tensor):
        packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scale.T, zeros=zero.T)
        config |= {"version": "gemm", "zero_point": True}
    else:
        packed = AutoRoundLinear.from_linear(layer, 4, GROUP, scales=scale.T, zeros=zero, device="cpu")
        config |= {"packing_format": "auto_round:auto_awq", "sym": True}
    return (
        config,
        packed.state_dict(),
        dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T,
    )


def modelopt() -> Sample:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, factor = NVFP4QTensor.quantize(weight(), 16)
    values = packed.dequantize(torch.float32, scale=scale, double_scale=factor, block_sizes={-1: 16})
    stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": factor}
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, stored, values


def modelopt_fp8() -> Sample:
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(weight())
    stored = {"weight": packed._quantized_data, "weight_scale": scale}
    return {"quant_method": "modelopt", "quant_algo": "FP8"}, stored, packed.dequantize(torch.float32, scale=scale)


def quark(form: str) -> Sample:
    from quark.torch import ModelQuantizer
    from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
    from quark.torch.export.utils import _fix_state_dict_key_on_save
    from quark.torch.quantization.config import config as settings

    spec = {
        "mxfp4": settings.OCP_MXFP4Spec(ch_axis=-1, is_dynamic=False),
        "fp8-channel": settings.FP8E4M3PerChannelSpec(ch_axis=0, is_dynamic=False),
    }[form]
    config = settings.QConfig(global_quant_config=settings.QLayerConfig(weight=spec.to_quantization_spec()))
    model = torch.nn.Sequential(torch.nn.Linear(COLS, ROWS, bias=False))
    model[0].weight.data = weight()
    (layer,) = ModelQuantizer(config).quantize_model(model)
    packed = QParamsLinear.from_module(layer, custom_mode="quark", pack_method="reorder")
    stored = {_fix_state_dict_key_on_save(name)[0]: tensor for name, tensor in packed.state_dict().items()}
    return config.to_dict(), stored, packed(torch.eye(COLS)).T


def samples() -> Iterator[tuple[str, Sample]]:
    packed, floats, group = "pack-quantized", "float-quantized", dict(strategy="group", group_size=GROUP)
    for bits in (4, 8):
        for kind, symmetric in (("symmetric", True), ("asymmetric", False)):
            name, common = f"int{bits}-{kind}", dict(num_bits=bits, symmetric=symmetric)
            yield f"compressed-{name}", compressed_tensors(packed, torch.bfloat16, **common, **group)
            yield f"compressed-{name}-channel", compressed_tensors(packed, torch.half, **common, strategy="channel")
            yield f"auto-gptq-{name}", auto_round("auto_round:auto_gptq", bits, symmetric)
    yield "compressed-actorder", compressed_tensors(packed, torch.float, num_bits=4, actorder="group", **group)
    yield "compressed-signed", compressed_tensors("int-quantized", num_bits=8, strategy="channel")
    for strategy, block in (("tensor", None), ("channel", None), ("block", [16, 32])):
        yield (
            f"compressed-fp8-{strategy}",
            compressed_tensors(floats, type="float", num_bits=8, strategy=strategy, block_structure=block),
        )
    fp4 = dict(type="float", num_bits=4, strategy="tensor_group", group_size=16, scale_dtype=torch.float8_e4m3fn)
    yield "compressed-nvfp4", compressed_tensors("nvfp4-pack-quantized", torch.float, **fp4)
    yield "modelopt-nvfp4", modelopt()
    yield "auto-round", auto_round("auto_round", 4, symmetric=False)
    yield "auto-round-gptqmodel", auto_round("auto_round:gptqmodel", 4, symmetric=False)
    yield "auto-round-awq", awq("auto-round")
    yield "gptq-actorder", auto_round("auto_round:gptqmodel", 4, symmetric=False, act_order=True)
    yield "awq", awq("awq")
    mxfp4 = dict(type="float", num_bits=4, scale_dtype=torch.uint8, **group)
    yield "compressed-mxfp4", compressed_tensors("mxfp4-pack-quantized", torch.float, **mxfp4)
    yield "modelopt-fp8", modelopt_fp8()
    for form in ("mxfp4", "fp8-channel"):
        yield f"quark-{form}", quark(form)


def main() -> None:
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    folder, configs = Path(sys.argv[1]), {}
    tensors: dict[str, Tensor] = {}
    for name, (config, stored, values) in samples():
        configs[name] = {"quantization_config": config}
        parts = stored | {"values": values.float()}
        tensors |= {f"{name}.{suffix}": tensor.contiguous().clone() for suffix, tensor in parts.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {library: version(library) for library in LIBRARIES})
    lines = (f"{json.dumps(name)}: {json.dumps(config)}" for name, config in configs.items())
    (folder / "configs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
