"""Checkpoints that tools/checkpoints writes, served by the real program."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from architectures import CONFIGS, list_tensors
from compare_formats import REFERENCE, compare
from editing import put_tensors
from formats import FORMATS
from generate import TINY_MODEL, random_model, stored_model, write_checkpoint
from harness import DEVICE, ROOT, THREE_DRAFTS, winnow
from logprobs import TARGET_LIMITS, compare_logprobs
from tensors import FP8_VALUES, Tensor, read_tensors, rounded

GENERATE = (*DEVICE, "--max-model-len", "256", "--max-tokens", "4", "--raw", "--prompt", "Hello there. " * 12)


def generator(*arguments):
    command = [sys.executable, ROOT / "tools/checkpoints/generate.py", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def rewritten(folder, name, extra=None):
    """The tiny model in a format, with extra F32 tensors."""
    write_checkpoint(stored_model(TINY_MODEL), FORMATS[name], folder)
    if extra:
        add_tensors(folder, extra)
    return folder


def add_tensors(folder, values):
    put_tensors(folder, {name: rounded(value, "F32") for name, value in values.items()})


def error_of(server, name):
    return compare_logprobs(server.prompt_logprobs(REFERENCE["ids"]), REFERENCE["logprobs"][name])


@pytest.mark.parametrize("name", FORMATS)
def test_matches_transformers_on_the_dequantised_weights(name):
    result = compare(name)
    assert result.passes, result


@pytest.mark.parametrize("name", ["mixed", "nvfp4", "mxfp4", "awq", "gptq-actorder", "w4afp8"])
def test_four_ranks_slice_each_kind_of_format(name):
    """A rank's 64 columns of an expert begin inside a group of 128."""
    result = compare(name, "-tp", "4", "--device-ids", "0,0,0,0")
    assert result.passes, result


@pytest.mark.parametrize("architecture", CONFIGS)
def test_two_ranks_score_each_architecture_as_one_does(serve, architecture, tmp_path):
    write_checkpoint(random_model(CONFIGS[architecture]), FORMATS["bf16"], tmp_path)
    ids = [token % 200 for token in REFERENCE["ids"][:60]]
    one, two = (serve(tmp_path, *flags).prompt_logprobs(ids) for flags in ((), ("-tp", "2", "--device-ids", "0,0")))
    assert np.std(one) > 0.5
    assert np.median(np.abs(np.subtract(one, two))) < 0.03  # Rounding may change a few rows' experts or keys.


def test_modelopt_declares_an_fp8_cache_in_its_own_file(serve, tmp_path):
    """If these scales were applied, every cached value would become zero."""
    folder = rewritten(tmp_path, "nvfp4", {f"model.layers.{i}.self_attn.k_proj.k_scale": 1e9 for i in range(4)})
    config = json.loads((folder / "config.json").read_text())
    settings = {"quant_algo": "NVFP4", "exclude_modules": config.pop("quantization_config")["ignore"]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"quantization": settings | {"kv_cache_quant_algo": "FP8"}})
    )
    server = serve(folder)
    assert "as fp8_e4m3" in server.log()
    assert error_of(server, "nvfp4").is_within(TARGET_LIMITS["fp8"])
    assert "as bfloat16" in serve(folder, "--kv-cache-dtype", "bfloat16").log()


def test_f32_matrices_are_rounded_with_a_warning(serve, tmp_path):
    write_checkpoint(stored_model(TINY_MODEL), replace(FORMATS["bf16"], float_type="F32"), tmp_path)
    server = serve(tmp_path)
    assert "They are rounded to BF16" in server.log()
    assert error_of(server, "bf16").is_within(TARGET_LIMITS["bfloat16"])


def test_gptq_may_carry_a_bias_only_of_zeros(tmp_path):
    bias = "model.layers.0.self_attn.o_proj.bias"
    folder = rewritten(tmp_path, "gptq", {bias: np.zeros(256)})
    assert winnow("generate", folder, *GENERATE).returncode == 0
    add_tensors(folder, {bias: np.arange(256)})
    assert f"tensor {bias} is no part" in winnow("generate", folder, *GENERATE).stderr


@pytest.mark.parametrize("architecture", CONFIGS)
def test_a_random_checkpoint_of_each_architecture_runs_every_format(architecture, tmp_path):
    config = CONFIGS[architecture]
    write_checkpoint(random_model(config), FORMATS["mixed"], tmp_path)
    result = winnow("generate", tmp_path, *GENERATE, *(THREE_DRAFTS if "num_nextn_predict_layers" in config else ()))
    assert result.returncode == 0, result.stderr


def test_the_generator_has_the_real_layout():
    def shapes(name):
        return list_tensors(json.loads((ROOT / "bench" / name / "config.json").read_text())).values()

    assert len(shapes("glm-5.2")) == 59_585
    assert sum(map(math.prod, shapes("glm-5.2"))) == 753_329_921_024 + 19_456
    tiny = stored_model(TINY_MODEL)
    assert list_tensors(tiny.config) == tiny.shapes


def test_the_generator_rounds_to_the_nearest_even_fp8_code():
    values = FP8_VALUES[:127]
    midpoints = (values[:-1] + values[1:]) / 2
    lower = np.arange(126)
    assert (rounded(-values, "F8_E4M3").data == 128 + np.arange(127)).all()
    assert (rounded(midpoints, "F8_E4M3").data == lower + lower % 2).all()
    assert (rounded(np.nextafter(midpoints, 0), "F8_E4M3").data == lower).all()
    assert rounded(np.array([1e9]), "F8_E4M3") == Tensor("F8_E4M3", 126)


def test_the_generators_command_line(tmp_path):
    options = ("--format", "fp8", "--override", "o_proj=awq", "--override", "q_a_proj=none", "--repeat")
    made = generator("random", "glm-5", tmp_path, "--set", "num_hidden_layers=2", *options)
    assert made.returncode == 0, made.stderr
    tensors = read_tensors(tmp_path)
    parts = ("o_proj.qweight", "q_a_proj.weight", "kv_a_proj_with_mqa.weight")
    assert [tensors[f"model.layers.1.self_attn.{part}"].dtype for part in parts] == ["I32", "BF16", "F8_E4M3"]
    assert "model.layers.2.eh_proj.weight" in tensors
    assert winnow("generate", tmp_path, *GENERATE, *THREE_DRAFTS).returncode == 0

    assert "is not empty" in generator("rewrite", TINY_MODEL, tmp_path).stderr
    assert "must hold safetensors in" in generator("rewrite", tmp_path, tmp_path / "again").stderr
