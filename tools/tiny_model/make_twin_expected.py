"""Writes what the tiny model's widened twin must give, beyond expected.json: in other formats, and for a long prompt.

Usage: PYTHONPATH=tools/checkpoints python tools/tiny_model/make_twin_expected.py tests/data/expected.json OUTPUT_FILE
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from random import Random
from unittest import mock

import torch
from torch import Tensor

from formats import FORMATS
from generate import TINY_MODEL, dequantized, stored_model
from make_expected import Json, noisy_ids, scored_case
from oracle import Oracle

OTHER_FORMATS = ("int4-int8mix", "nvfp4", "modelopt-mixed")
LONG_PROMPT, LONG_TOP_K = 6000, 2048
NOISY_RUNS = 64
NEAR_TIE = 0.01  # Between two experts' scores, which are sigmoids.


def through_fp8(values: Tensor) -> Tensor:
    """With a power-of-two scale for each 128 of them."""
    groups = values.unflatten(-1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil().exp2()
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


@contextlib.contextmanager
def rounding_noise(oracle: Oracle, cache: str) -> Iterator[None]:
    """Moves each output of a matrix or a norm by up to 2^-8 of itself, as rounding it to BF16 may.

    The indexer's queries and keys then go through FP8, as in DeepSeek's code and vLLM, and so may the cached latents.
    """
    config, multiply = oracle.model.config, torch.matmul

    def disturb(_module: torch.nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return output * (1 + (2 * torch.rand_like(output) - 1) * 2**-8)

    def matmul(a: Tensor, b: Tensor) -> Tensor:
        is_indexers = a.shape[-2:] == (config.index_n_heads, config.index_head_dim) == (a.shape[-2], b.shape[-2])
        return multiply(through_fp8(a), through_fp8(b.mT).mT) if is_indexers else multiply(a, b)

    with contextlib.ExitStack() as hooks, mock.patch("torch.matmul", matmul):
        for name, module in oracle.model.model.named_modules():
            if isinstance(module, torch.nn.Linear) or hasattr(module, "variance_epsilon"):
                hooks.enter_context(module.register_forward_hook(disturb))
            if cache == "fp8" and name.endswith("kv_a_layernorm"):
                hooks.enter_context(module.register_forward_hook(lambda _module, _inputs, out: through_fp8(out)))
        yield


def chat_case(oracle: Oracle, prompt: list[int]) -> Json:
    """For each type of cache, `settled` counts the output's first tokens that no such noise changed."""
    output = oracle.greedy(prompt, 200)

    def settled(cache: str) -> int:
        with rounding_noise(oracle, cache):
            runs = [oracle.logprobs(prompt + output)[len(prompt) - 1 : -1].argmax(-1) for _ in range(NOISY_RUNS)]
        return int((torch.stack(runs) == torch.tensor(output)).all(0).cumprod(0).sum())

    return {"output_ids": output, "settled": {cache: settled(cache) for cache in ("bfloat16", "fp8")}}


def near_ties(oracle: Oracle, ids: list[int]) -> list[tuple[int, int, float]]:
    """Each (step, position, draft logprob) that moves by over 1 if the MTP router's near ties go the other way."""
    router = oracle.draft_layer.mlp.gate
    bias = router.e_score_correction_bias

    def favour_runner_up(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        ranked = (torch.nn.functional.linear(inputs[0][0], module.weight).sigmoid() + bias).topk(module.top_k + 1)
        module.e_score_correction_bias = bias + NEAR_TIE * torch.nn.functional.one_hot(ranked.indices[:, -1], len(bias))

    usual = scored_case(oracle, ids)["draft_logprobs"]
    with router.register_forward_pre_hook(favour_runner_up):
        other = scored_case(oracle, ids)["draft_logprobs"]
    return [
        (step, position, logprob)
        for step, logprobs in enumerate(other)
        for position, logprob in enumerate(logprobs)
        if abs(logprob - usual[step][position]) > 1
    ]


def oracle_for(name: str) -> Oracle:
    weights = dequantized(stored_model(TINY_MODEL), FORMATS[name])
    return Oracle(TINY_MODEL, {key: torch.from_numpy(values) for key, values in weights.items()})


def in_format(oracle: Oracle, expected: Json) -> Json:
    scored = [scored_case(oracle, case["ids"]) for case in expected["scored"]]
    return {
        "chats": [chat_case(oracle, chat["prompt_ids"]) for chat in expected["chats"]],
        "scored": [{key: values for key, values in case.items() if key != "ids"} for case in scored],
    }


def main() -> None:
    torch.manual_seed(1)
    expected = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    oracle = Oracle(TINY_MODEL, index_topk=LONG_TOP_K)
    long = scored_case(oracle, noisy_ids(oracle, Random(1), LONG_PROMPT)) | {"index_topk": LONG_TOP_K}
    oracles = {name: oracle_for(name) for name in OTHER_FORMATS}
    values = {"formats": {name: in_format(each, expected) for name, each in oracles.items()}, "long": long}
    values["near_ties"] = {
        name: [near_ties(each, case["ids"]) for case in expected["scored"]]
        for name, each in (oracles | {"fp8": Oracle(TINY_MODEL)}).items()
    }
    Path(sys.argv[2]).write_text(json.dumps(values, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
