"""The formats that can be written: which scheme each module gets, and how config.json then declares them."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from quantize import WHOLE, Scheme
from tensors import Json

Assignment = dict[str, Scheme | None]  # By module. None leaves it unquantised.
Rule = tuple[str, Scheme | None]  # A regex to search a module's name for. The MTP layer's names start with `mtp:`.

FP8 = Scheme("fp8", "fp8", (128, 128), "F32")
NVFP4 = Scheme("modelopt", "fp4", (1, 16), "F8_E4M3")
MXFP4 = Scheme("compressed-tensors", "fp4", (1, 32), "U8", power_of_two=True)
INT4 = Scheme("compressed-tensors", "int4", (1, 128), "BF16")
INT8 = replace(INT4, code="int8")
GPTQ = Scheme("gptq", "int4", (1, 128), "F16")
ACT_ORDER = replace(GPTQ, group=(1, 32), symmetric=False, act_order=True)

SCHEMES = {
    "fp8": FP8,
    "fp8-ue8m0": replace(FP8, power_of_two=True),
    "fp8-channel": replace(INT4, code="fp8", group=(1, WHOLE)),
    "fp8-tensor": replace(INT4, code="fp8", group=(WHOLE, WHOLE)),
    "fp8-modelopt": Scheme("modelopt", "fp8", (WHOLE, WHOLE), "F32"),
    "nvfp4": NVFP4,
    "nvfp4-compressed": replace(NVFP4, packing="compressed-tensors"),
    "mxfp4": MXFP4,
    "mxfp4-quark": replace(MXFP4, packing="quark"),
    "int4": INT4,
    "int4-channel": replace(INT4, group=(1, WHOLE)),
    "int4-asymmetric": replace(INT4, group=(1, 32), symmetric=False),
    "int4-actorder": replace(INT4, group=(1, 64), act_order=True),
    "int8": INT8,
    "int8-channel": replace(INT8, group=(1, WHOLE)),
    "int8-asymmetric": replace(INT8, symmetric=False),
    "gptq": GPTQ,
    "gptq-actorder": ACT_ORDER,
    "gptq-v2-int8": replace(GPTQ, packing="gptq_v2", code="int8", symmetric=False),
    "auto-round": replace(GPTQ, group=(1, 64), signed_scales=True),
    "awq": replace(GPTQ, packing="awq", symmetric=False),
    "w4afp8": replace(INT4, packing="w4afp8"),
}
EXPERTS = r"\.experts\."


@dataclass(frozen=True)
class Format:
    rules: tuple[Rule, ...]  # The first that matches applies.
    method: str | None = None  # quant_method, unless it is that of the last rule.
    float_type: str = "BF16"  # Of the matrices that are not quantised.

    def assign(self, modules: Iterable[str], draft_prefix: str) -> Assignment:
        def select(module: str) -> Scheme | None:
            name = "mtp:" + module if module.startswith(draft_prefix) else module
            return next((scheme for regex, scheme in self.rules if re.search(regex, name)), None)

        return {module: select(module) for module in modules}

    def declare(self, assignment: Assignment) -> Json | None:
        """quantization_config. What its method cannot express it lists as left alone, and the tensors then decide."""
        counts = Counter(scheme for scheme in assignment.values() if scheme)
        if not counts:
            return None
        main = self.rules[-1][1] or counts.most_common(1)[0][0]
        method = self.method or _method(main)
        declared = {main, FP8} if method == "w4afp8" else {main, replace(main, act_order=False)}
        if method in ("compressed-tensors", "modelopt"):
            declared = {scheme for scheme in counts if scheme.packing == method}
        skipped = [module for module, scheme in assignment.items() if scheme not in declared]
        return {"quant_method": method} | _settings(method, main, skipped, assignment)


def _method(scheme: Scheme) -> str:
    return "auto-round" if scheme.signed_scales else scheme.packing.removesuffix("_v2")


def _settings(method: str, main: Scheme, skipped: list[str], assignment: Assignment) -> Json:
    integers = {"bits": main.bits, "group_size": main.group[1]}
    match method:
        case "fp8":
            fp8 = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": main.group}
            return fp8 | ({"scale_fmt": "ue8m0"} if main.power_of_two else {}) | {"modules_to_not_convert": skipped}
        case "w4afp8":
            return {"ignored_layers": skipped}
        case "modelopt":
            return _modelopt_settings(assignment) | {"ignore": skipped}
        case "quark":
            weight = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
            return {"global_quant_config": {"weight": weight}, "exclude": skipped}
        case "awq":
            return integers | {"version": "gemm", "zero_point": not main.symmetric, "modules_to_not_convert": skipped}
        case "gptq":
            order = {"sym": main.symmetric, "desc_act": main.act_order, "checkpoint_format": main.packing}
            return integers | order | {"dynamic": {f"-:{re.escape(module)}$": {} for module in skipped}}
        case "auto-round":
            packing = {"sym": main.symmetric, "data_type": "int", "packing_format": "auto_round:auto_gptq"}
            return integers | packing | {"extra_config": {module: {"bits": 16} for module in skipped}}
    targets: dict[Scheme, list[str]] = {}
    for module, scheme in assignment.items():
        if scheme and scheme.packing == method:
            targets.setdefault(scheme, []).append(module)
    groups = {f"group_{i}": _compressed_group(*entry) for i, entry in enumerate(targets.items())}
    formats = {group["format"] for group in groups.values()}
    overall = formats.pop() if len(formats) == 1 else "mixed-precision"
    return {"format": overall, "quantization_status": "compressed", "config_groups": groups, "ignore": skipped}


def _modelopt_settings(assignment: Assignment) -> Json:
    algorithms: dict[str, Json] = {"fp8": {"quant_algo": "FP8"}, "fp4": {"quant_algo": "NVFP4", "group_size": 16}}
    codes = {module: scheme.code for module, scheme in assignment.items() if scheme and scheme.packing == "modelopt"}
    if len(used := set(codes.values())) == 1:
        return algorithms[used.pop()]
    layers = {re.sub(r"(?<=\.experts)\..*", "", module): algorithms[code] for module, code in codes.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _compressed_group(scheme: Scheme, targets: list[str]) -> Json:
    rows, cols = scheme.group
    is_nvfp4 = scheme.scale_type == "F8_E4M3"
    strategy = "tensor" if rows == WHOLE else "channel" if cols == WHOLE else "group"
    weights = {
        "type": "int" if scheme.code.startswith("int") else "float",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "strategy": "tensor_group" if is_nvfp4 else strategy,
        "group_size": cols if strategy == "group" else None,
        "actorder": "group" if scheme.act_order else None,
    }
    inputs = weights | {"dynamic": "local"} if is_nvfp4 else None
    fp4 = "nvfp4-pack-quantized" if is_nvfp4 else "mxfp4-pack-quantized"
    container = {"fp8": "float-quantized", "fp4": fp4}.get(scheme.code, "pack-quantized")
    return {"targets": targets, "format": container, "weights": weights, "input_activations": inputs}


def _mix(*rules: tuple[str, str | None]) -> Format:
    return Format(tuple((regex, SCHEMES[name] if name else None) for regex, name in rules))


FORMATS = {
    "bf16": _mix(("", None)),
    "f16": replace(_mix(("", None)), float_type="F16"),
    **{name: _mix(("", name)) for name in SCHEMES},
    "w4afp8": replace(_mix((EXPERTS, "w4afp8"), ("", "fp8")), method="w4afp8"),
    # An expert that no calibration token reached keeps its columns in order.
    "gptq-actorder": Format(((r"\.experts\.3\.", replace(ACT_ORDER, act_order=False)), ("", ACT_ORDER))),
    "int4-int8mix": _mix(
        (r"^model\.layers\.0\.|\.indexer\.", None), ("^mtp:", "int8-channel"), (EXPERTS, "int4"), ("", "int8")
    ),
    # As NVIDIA's GLM-5.3.
    "modelopt-mixed": _mix(("^mtp:", None), (EXPERTS, "nvfp4"), (r"\.mlp\.\w+_proj", "fp8-modelopt"), ("", None)),
    "mixed": _mix(
        ("^mtp:", "fp8"),
        (r"layers\.1.*\.experts\.", "nvfp4"),
        (r"layers\.2.*\.experts\.", "awq"),
        (EXPERTS, "w4afp8"),
        ("shared_experts|[.]q_proj", "gptq"),
        ("q_a_proj|[.]k_proj", None),
        ("kv_a_proj|[.]v_proj", "nvfp4-compressed"),
        ("kv_b_proj", "int8-asymmetric"),
        ("wq_b", "fp8-tensor"),
        ("q_b_proj", "int4-channel"),
        ("down_proj", "int8-channel"),
        ("", "int4-actorder"),
    ),
}

# As GLM-5.3-Flash's releases, for the tiny one, whose even layers are recurrent.
FLASH_FORMATS = {
    "fp8": _mix((r"layers\.[02]\.self_attn|kv_b_proj|\.indexer\.", None), ("", "fp8")),
    "nvfp4": _mix(("^mtp:|self_attn|shared_experts", None), ("", "nvfp4")),
    "int4": _mix((EXPERTS, "int4"), ("", None)),
}
