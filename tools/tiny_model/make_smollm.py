"""Writes the values that an engine must reproduce on the real weights of SmolLM2-135M-Instruct, which it downloads.

Usage: python tools/tiny_model/make_smollm.py OUTPUT_FILE
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from make_expected import CLEAR_MARGIN, scores

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = ["What is the capital of France?", "And of Italy?"]
ANSWER_TOKENS = 40
TEXT = """Winnowing separates grain from chaff. The farmer throws the threshed crop into the air, and the wind carries \
the light husks away while the heavy kernels fall back down. In 1737, Andrew Rodger built a machine for it.

def winnow(items: list[float], limit: float = 0.25) -> list[float]:
    return [item for item in items if item > limit]

Le blé est séparé de la balle. 风选把谷粒和糠分开。🌾<|im_end|>
<|im_start|>user
What is 12 * 34?<|im_end|>
<|im_start|>assistant
12 * 34 = 408. To repeat: winnowing separates grain from chaff, and Andrew Rodger built his machine in 1737."""


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)

    def logprobs(ids: list[int]) -> torch.Tensor:
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)

    messages, turns = [], []
    for question in TURNS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=ANSWER_TOKENS)[0].tolist()
        best = logprobs(whole)[len(prompt) - 1 : -1].topk(2).values
        answer = tokenizer.decode(whole[len(prompt) :], skip_special_tokens=True)
        if whole[-1] != tokenizer.eos_token_id or (best[:, 0] - best[:, 1]).min() < CLEAR_MARGIN:
            sys.exit(f"The answer to {question!r} is too long or too close a call: {answer!r}")
        messages.append({"role": "assistant", "content": answer})
        turns.append({"question": question, "prompt_tokens": len(prompt), "answer": answer})

    ids = tokenizer.encode(TEXT)
    expected = {"model": MODEL, "turns": turns, "text": TEXT, "ids": ids, "logprobs": scores(logprobs(ids), ids[1:])}
    Path(sys.argv[1]).write_text(json.dumps(expected, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
