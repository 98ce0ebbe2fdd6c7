"""Writes checkpoints in any weight format that winnow reads. It needs only NumPy."""

import argparse
import functools
import json
import re
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from architectures import CONFIGS, Shapes, draft_prefix, flattened, is_projection, list_tensors, nested
from formats import FORMATS, SCHEMES, Assignment, Format
from quantize import Scheme, pack, quantize
from tensors import Array, Json, Tensor, read_tensors, rounded, write_json, write_tensors
from tiling import Axis, Tiling
from twin import Twin, twin_config

TINY_MODEL = Path(__file__).resolve().parents[2] / "models/tiny-glm-dsa"
TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")
REPEATED_ROWS = 128  # One block of FP8.


@dataclass(frozen=True)
class Model:
    """A model's weights, apart from how they are stored."""

    config: Json
    shapes: Shapes
    read: Callable[[str], Array]  # As float32.
    text_folder: Path  # Where its tokenizer is.
    tilings: Mapping[str, Tiling] = field(default_factory=dict)  # These matrices are made of what `read` gives.

    def assign(self, target: Format) -> Assignment:
        modules = (name.removesuffix(".weight") for name in self.shapes if is_projection(name))
        return target.assign(modules, draft_prefix(self.config))


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and name.endswith(".weight")


def stored_model(folder: Path) -> Model:
    config, stored = flattened(json.loads((folder / "config.json").read_text())), read_tensors(folder)
    quantization = config.pop("quantization_config", None) or {}
    if not stored or any(tensor.dtype not in ("F32", "F16", "BF16", "F8_E4M3") for tensor in stored.values()):
        raise ValueError(f"{folder} must hold safetensors in F32, F16, BF16 or block FP8")
    if quantization.get("quant_method", "fp8") != "fp8":
        raise ValueError(f"{folder} is quantised by {quantization['quant_method']}; only block FP8 can be rewritten")

    def read(name: str) -> Array:
        values = stored[name].floats()
        if stored[name].dtype == "F8_E4M3":
            height, width = quantization["weight_block_size"]
            scales = stored[name + "_scale_inv"].floats().repeat(width, 1).repeat(height, 0)
            values *= scales[: len(values), : values.shape[1]]
        return values

    shapes = {name: tensor.data.shape for name, tensor in stored.items() if not name.endswith("_scale_inv")}
    return Model(config, shapes, read, folder)


def random_model(config: Json, seed: int = 0, repeats: bool = False) -> Model:
    """Each product keeps its input's size. Router biases lie near 7, as GLM's do."""
    shapes = list_tensors(config)

    def read(name: str) -> Array:
        rows, *cols = shapes[name]
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        repeated = repeats and _is_matrix(name, shapes[name])
        noise = random.standard_normal((min(rows, REPEATED_ROWS) if repeated else rows, *cols), np.float32)
        if name.endswith("dt_bias"):
            return 1.5 * noise - 3  # Some channels forget at once, and some remember for hundreds of tokens.
        if name.endswith(("_base", "_ape")):
            return noise
        if name.endswith("A_log"):
            return 0.3 * noise
        if cols:
            return noise if name.endswith("embed_tokens.weight") else noise * cols[0] ** -0.5
        if name.endswith("e_score_correction_bias"):
            return 7 + 0.02 * noise
        return 0.1 * noise + (0 if name.endswith(".bias") else 1)

    config = {key: value for key, value in config.items() if key != "quantization_config"}
    by_shape = {
        shape: Tiling(name, Axis.cycle(REPEATED_ROWS, shape[0]), Axis.cycle(shape[1]))
        for shape, name in {shape: name for name, shape in shapes.items() if _is_matrix(name, shape)}.items()
        if repeats
    }
    tilings = {name: by_shape[shape] for name, shape in shapes.items() if shape in by_shape}
    return Model(config, shapes, read, TINY_MODEL, tilings)


def widened_model(small: Model, like: Json, target: Format, seed: int = 0) -> Model:
    """With the sizes of `like`. In that format, it computes what the small model does in that format."""
    if target.float_type == "F16":
        raise ValueError("a widened model has weights beyond the range of F16")
    config = twin_config(small.config, like)
    twin = Twin(small.config, config, small.read, small.assign(target), seed)

    def read(name: str) -> Array:
        return twin.vectors[name] if name in twin.vectors else small.read(name)

    return Model(config, list_tensors(config), read, small.text_folder, twin.matrices)


def _stored_tensors(model: Model, target: Format, assignment: Assignment) -> Iterator[tuple[str, Tensor]]:
    def matrix(name: str, scheme: Scheme | None) -> dict[str, Tensor]:
        if scheme:
            return pack(quantize(model.read(name), scheme))
        return {"weight": rounded(model.read(name), target.float_type)}

    def tiled(tiling: Tiling, scheme: Scheme | None) -> dict[str, Tensor]:
        if scheme:
            return pack(tiling.quantized(quantize(model.read(tiling.source), scheme)))
        return {"weight": tiling.floats(model.read(tiling.source), target.float_type)}

    uses, tiled_once = Counter(model.tilings.values()), functools.cache(tiled)
    for name, shape in model.shapes.items():
        if not _is_matrix(name, shape):
            yield name, rounded(model.read(name), _vector_type(model, name, target))
            continue
        module = name.removesuffix(".weight")
        scheme = assignment.get(module)
        tiling = model.tilings.get(name)
        parts = (tiled_once if uses[tiling] > 1 else tiled)(tiling, scheme) if tiling else matrix(name, scheme)
        yield from ((f"{module}.{suffix}", tensor) for suffix, tensor in parts.items())
        if scheme and scheme.packing == "w4afp8" and (expert := re.fullmatch(r"(.*\.experts\.\d+)\.(\w+)", module)):
            alias = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[expert[2]]
            yield f"{expert[1]}.{alias}.input_scale", rounded(np.ones(1), "BF16")


def _vector_type(model: Model, name: str, target: Format) -> str:
    is_float = name.endswith(("e_score_correction_bias", "_base", "_scale", "A_log", "dt_bias"))
    return "F32" if is_float or model.config["model_type"] == "deepseek_v32" else target.float_type


def write_checkpoint(model: Model, target: Format, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty")
    assignment = model.assign(target)
    config = {key: value for key, value in model.config.items() if key != "torch_dtype"}
    config["dtype"] = "float16" if target.float_type == "F16" else "bfloat16"
    if quantization := target.declare(assignment):
        config["quantization_config"] = quantization
    write_json(folder / "config.json", nested(config))
    for name in TEXT_FILES:
        if (model.text_folder / name).exists():
            shutil.copyfile(model.text_folder / name, folder / name)
    write_tensors(folder, _stored_tensors(model, target, assignment))


def dequantized(model: Model, target: Format) -> dict[str, Array]:
    """The weights that `write_checkpoint` stores, as float32, worked out without packing them."""
    assignment, weights = model.assign(target), {}
    for name, shape in model.shapes.items():
        if scheme := assignment.get(name.removesuffix(".weight")):
            weights[name] = quantize(model.read(name), scheme).values()
        else:
            dtype = target.float_type if len(shape) == 2 else _vector_type(model, name, target)
            weights[name] = rounded(model.read(name), dtype).floats()
    return weights


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--format", choices=FORMATS, help="by default bf16, or fp8 for widen")
    shared.add_argument(
        "--override",
        action="append",
        default=[],
        metavar="REGEX=FORMAT",
        help="another format, or `none`, for the modules whose names contain REGEX; the first that matches applies",
    )
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    rewrite = commands.add_parser("rewrite", parents=[shared], help="rewrite a checkpoint in another format")
    rewrite.add_argument("source", type=Path)
    rewrite.add_argument("output", type=Path)
    random = commands.add_parser("random", parents=[shared], help="make a checkpoint of random weights")
    random.add_argument("source", help=f"a folder with a config.json, or one of {', '.join(CONFIGS)}")
    random.add_argument("output", type=Path)
    random.add_argument("--repeat", action="store_true", help="repeat one block, to write a large checkpoint quickly")
    widen = commands.add_parser("widen", parents=[shared], help="rewrite a small model at a large one's sizes")
    widen.add_argument("source", type=Path)
    widen.add_argument("output", type=Path)
    widen.add_argument(
        "--like", required=True, metavar="CONFIG_FOLDER", help="a folder whose config.json has the sizes"
    )
    for command in (random, widen):
        command.add_argument(
            "--set", action="append", default=[], metavar="KEY=JSON", help="change a key of the config"
        )
        command.add_argument("--seed", type=int, default=0)
    return parser


def _target(name: str, overrides: list[str]) -> Format:
    rules = []
    for override in overrides:
        regex, _, scheme = override.rpartition("=")
        if scheme not in ("none", *SCHEMES):
            raise ValueError(f"--override {override}: the format must be none or one of {', '.join(SCHEMES)}")
        rules.append((regex, SCHEMES.get(scheme)))
    return replace(FORMATS[name], rules=(*rules, *FORMATS[name].rules))


def _config(source: str, changes: list[str]) -> Json:
    config = CONFIGS.get(source) or flattened(json.loads((Path(source) / "config.json").read_text()))
    return config | {key: json.loads(value) for key, _, value in (change.partition("=") for change in changes)}


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    try:
        default = "fp8" if options.command == "widen" else "bf16"
        target = _target(options.format or default, options.override)
        if options.command == "rewrite":
            model = stored_model(options.source)
        elif options.command == "widen":
            model = widened_model(
                stored_model(options.source), _config(options.like, options.set), target, options.seed
            )
        else:
            model = random_model(_config(options.source, options.set), options.seed, options.repeat)
        write_checkpoint(model, target, options.output)
    except (OSError, ValueError, re.error) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
