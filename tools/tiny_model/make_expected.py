"""Writes the values that an engine must reproduce on the tiny checkpoint.

Usage: python tools/tiny_model/make_expected.py CHECKPOINT_FOLDER OUTPUT_FILE SEED
"""

import json
import sys
from pathlib import Path
from random import Random
from typing import Any

import torch

import corpus
from oracle import Oracle

Json = dict[str, Any]

CLEAR_MARGIN = 0.25  # the least lead of the best token, in nats; rounding moves clean text by about 0.002


def noisy_ids(oracle: Oracle, rng: Random, length: int) -> list[int]:
    """Corpus text with a quarter of its tokens replaced: far more sensitive to mistakes than clean text."""
    ids: list[int] = []
    while len(ids) < length:
        ids += oracle.tokenizer.encode(corpus.document(rng))
    return [token if rng.random() > 0.25 else rng.randrange(1000) for token in ids[:length]]


def scores(logprobs: torch.Tensor, targets: list[int]) -> list[float]:
    return [round(float(row[target]), 4) for row, target in zip(logprobs, targets)]


def scored_case(oracle: Oracle, ids: list[int]) -> Json:
    drafts = [scores(rows, ids[step + 2 :]) for step, rows in enumerate(oracle.draft_logprobs(ids, 3))]
    return {"ids": ids, "logprobs": scores(oracle.logprobs(ids), ids[1:]), "draft_logprobs": drafts}


def requests(rng: Random) -> list[Json]:
    def ask(text: str, **extra: object) -> Json:
        return {"messages": [{"role": "user", "content": text}], **extra}

    direct = {"chat_template_kwargs": {"enable_thinking": False}}
    cases = [ask("Hello"), ask("Repeat: " + " ".join(rng.choices(corpus.CITIES + corpus.ANIMALS, k=16)))]
    cases += [ask(corpus.word_problem(rng)[0], **extra) for extra in ({}, {}, {}, direct)]
    for size in (3, 12, 20, 25, 30, 35, 40, 40):
        text, codes = corpus.ledger(rng, size)
        cases.append(ask(f"{text}What is the code for {rng.choice(list(codes))}?"))
    weather = f"What is the weather in {' and '.join(rng.sample(corpus.CITIES, 2))} for {rng.randint(2, 14)} days?"
    return cases + [
        ask(q, tools=corpus.TOOLS) for q in (weather, "What time is it?", f"Open locker {rng.randint(1000, 9999)}.")
    ]


def chat_case(oracle: Oracle, request: Json) -> Json | None:
    prompt = oracle.chat_ids(request["messages"], tools=request.get("tools"), **request.get("chat_template_kwargs", {}))
    output = oracle.greedy(prompt, 200)
    best = oracle.logprobs(prompt + output)[len(prompt) - 1 : -1].topk(2).values
    if (best[:, 0] - best[:, 1]).min() < CLEAR_MARGIN:
        return None
    return {
        "request": request,
        "prompt_ids": prompt,
        "output_ids": output,
        "text": oracle.tokenizer.decode(output[:-1]),
    }


def main() -> None:
    oracle, rng = Oracle(Path(sys.argv[1])), Random(int(sys.argv[3]))
    chats = [case for request in requests(rng) if (case := chat_case(oracle, request))]
    scored = [scored_case(oracle, noisy_ids(oracle, rng, length)) for length in (120, 260, 700, 1400)]
    Path(sys.argv[2]).write_text(json.dumps({"chats": chats, "scored": scored}, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
