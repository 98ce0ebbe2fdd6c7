"""The fields on sampling and stopping, which both endpoints share."""

import collections
import json

import pytest

from harness import EXPECTED, MODEL

HELLO = EXPECTED["chats"][0]
STORY = "[gMASK]<sop><|user|>Tell me a story about a fox.<|assistant|><think>"


def story(server, **fields):
    fields = {"max_tokens": 48, "ignore_eos": True, "return_token_ids": True} | fields
    return server.complete(STORY, **fields)["choices"][0]


def tokens(server, **fields):
    return story(server, **fields)["token_ids"]


def hello(server, **fields):
    """The greedy answer, once it has been seen to stream as it comes whole."""
    request = {"prompt": HELLO["prompt_ids"], "temperature": 0, "max_tokens": 100, "return_token_ids": True} | fields
    reply = server.json("/v1/completions", request)
    *chunks, last = server.stream("/v1/completions", request | {"stream_options": {"include_usage": True}})
    (whole,), parts = reply["choices"], [chunk["choices"][0] for chunk in chunks]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
    assert (parts[-1]["finish_reason"], parts[-1]["stop_reason"]) == (whole["finish_reason"], whole["stop_reason"])
    assert last["usage"] == reply["usage"]
    assert reply["usage"]["completion_tokens"] == len(whole["token_ids"])
    return whole


def test_a_seed_decides_the_answer_with_or_without_drafts(server, plain_server):
    assert tokens(server, seed=1) == tokens(server, seed=1) == tokens(plain_server, seed=1)
    assert tokens(server, seed=1) != tokens(server, seed=-1)
    assert tokens(server, temperature=2) != tokens(server, temperature=2)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_filter_is_greedy(server, narrow):
    hot = {"temperature": 3, "top_p": 1, "top_k": -1, "seed": 1}
    assert tokens(server, **hot | narrow) == tokens(server, temperature=0) != tokens(server, **hot)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 2), (-1, 0.5)])
def test_penalties_follow_openais_formula(server, presence, frequency):
    fields = {"presence_penalty": presence, "frequency_penalty": frequency, "logprobs": 20, "max_tokens": 120}
    logprobs = story(server, temperature=0, **fields)["logprobs"]
    seen = collections.Counter()
    changed = False
    for token, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True):
        scores = {text: score - frequency * seen[text] - presence * (seen[text] > 0) for text, score in top.items()}
        assert scores[token] == pytest.approx(max(scores.values()), abs=1e-3)
        changed |= top[token] < max(top.values())
        seen[token] += 1
    assert changed


def test_repetition_penalty(server):
    assert len(set(tokens(server, temperature=0, repetition_penalty=100))) > len(set(tokens(server, temperature=0)))


def test_defaults_come_from_the_generation_config(server, serve, tmp_path):
    hot = {"temperature": 3, "seed": 1}
    assert tokens(server, seed=1) == tokens(server, seed=1, temperature=1)
    assert tokens(server, **hot) == tokens(server, top_p=0.95, **hot) != tokens(server, top_p=1, **hot)
    assert tokens(serve(MODEL, "--generation-config", "vllm"), **hot) == tokens(server, top_p=1, **hot)

    own = {"temperature": 4, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.5}
    (tmp_path / "generation_config.json").write_text(json.dumps(own | {"max_new_tokens": 5}))
    other = serve(MODEL, "--generation-config", tmp_path)
    assert tokens(other, seed=1) == tokens(server, seed=1, **own)
    assert other.chat("Hello", ignore_eos=True)["usage"]["completion_tokens"] == 5


def test_allowed_token_ids(server, plain_server):
    fields = {"allowed_token_ids": [13, 31, 32, 258, 267, 1023], "seed": 1}
    chosen = tokens(server, **fields)
    assert {13} < set(chosen) <= set(fields["allowed_token_ids"])
    assert chosen == tokens(plain_server, **fields)


# Steps give up to four tokens, so stops at consecutive words fall at every place in a draft.
@pytest.mark.parametrize("stop", ["should", " say", "what", "at I a", "</think>I", "tiny sp", "tests.", "🌾"])
@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_ends_the_answer_at_its_token(server, plain_server, stop, include):
    fields = {"stop": ["never said", stop], "include_stop_str_in_output": include, "logprobs": 0}
    choice = hello(server, **fields)
    before = HELLO["text"].partition(stop)[0]
    assert choice["text"] == before + (stop if include else "")
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", stop)

    count = len(choice["token_ids"])
    assert len(choice["logprobs"]["tokens"]) == count
    assert stop in hello(plain_server, max_tokens=count)["text"]
    assert stop not in hello(plain_server, max_tokens=count - 1)["text"]
    assert choice["token_ids"] == hello(plain_server, **fields)["token_ids"]


def test_a_stop_string_frees_the_engine(server):
    before = server.metrics()["generation_tokens_total"]
    hello(server, stop="should", ignore_eos=True, max_tokens=30_000)
    server.wait_until_idle()
    assert server.metrics()["generation_tokens_total"] - before < 30_000


def test_text_held_back_for_a_stop_string_is_released_at_the_end(server):
    assert hello(server, stop="story. 🌾 and more")["text"] == HELLO["text"]
    choice = hello(server, stop="say nothing", max_tokens=3)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("I should say", "length", None)


def test_an_answer_cut_inside_a_character(server):
    assert hello(server, max_tokens=len(HELLO["output_ids"]) - 2)["text"] == HELLO["text"][:-1] + "\ufffd"


def test_stop_token_ids(server):
    choice = hello(server, stop_token_ids=[1008])
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("I should say what I am.", "stop", 1008)
    assert choice["token_ids"] == HELLO["output_ids"][:8]
    assert hello(server, stop_token_ids=[1008], include_stop_str_in_output=True)["text"].endswith("am.</think>")


def test_ignore_eos_and_skip_special_tokens(server):
    fields = {"ignore_eos": True, "max_tokens": len(HELLO["output_ids"]) + 3}
    choice = hello(server, **fields)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (fields["max_tokens"], "length")
    assert "<|user|>" not in choice["text"]
    assert hello(server, skip_special_tokens=False, **fields)["text"].startswith(HELLO["text"] + "<|user|>")
    assert hello(server, skip_special_tokens=False)["text"] == HELLO["text"], "the EOS that ends an answer is not text"


def test_min_tokens_puts_off_every_kind_of_stop(server, plain_server):
    length = len(HELLO["output_ids"])
    assert hello(server, min_tokens=length - 1)["token_ids"] == HELLO["output_ids"]
    longer = hello(server, min_tokens=length)["token_ids"]
    assert (longer[: length - 1], len(longer) > length) == (HELLO["output_ids"][:-1], True)
    assert longer == hello(plain_server, min_tokens=length)["token_ids"]

    third = HELLO["output_ids"][2]
    assert hello(server, stop_token_ids=[third], min_tokens=2)["token_ids"] == HELLO["output_ids"][:3]
    assert hello(server, stop_token_ids=[third], min_tokens=3)["token_ids"][2] != third
    assert hello(server, stop=" am", min_tokens=8)["text"] == "I should say what I am.</think>I"


def test_logit_bias_moves_the_choice_but_not_the_logprobs(server, plain_server):
    top = hello(server, max_tokens=1, logprobs=2, return_tokens_as_token_ids=True)["logprobs"]["top_logprobs"][0]
    (first, high), (second, low) = sorted(((int(key[9:]), value) for key, value in top.items()), key=lambda e: -e[1])
    assert hello(server, max_tokens=1, logit_bias={second: high - low - 0.01})["token_ids"] == [first]
    choice = hello(server, max_tokens=1, logprobs=0, logit_bias={second: high - low + 0.01})
    assert (choice["token_ids"], choice["logprobs"]["token_logprobs"]) == ([second], [low])

    fields = {"seed": 3, "logit_bias": dict.fromkeys(tokens(server, seed=3)[::2], -100)}
    assert not set(tokens(server, **fields)) & set(fields["logit_bias"])
    assert tokens(server, **fields) == tokens(plain_server, **fields)
    assert set(tokens(server, logit_bias={7: 1e30})) == {7}


def test_bad_words_are_not_written(server, plain_server):
    text = hello(server, bad_words=["a tiny", "never said"])["text"]
    assert text.startswith("I should say what I am.</think>I am a")
    assert "a tiny" not in text
    assert text == hello(plain_server, bad_words=["a tiny"])["text"]


@pytest.mark.parametrize("budget", [0, 1, 2, 3, 4, 7, 9])
def test_a_thinking_budget_closes_the_reasoning(server, budget):
    own = HELLO["output_ids"].index(1008)
    ids = hello(server, thinking_token_budget=budget)["token_ids"]
    assert ids.index(1008) == min(budget, own)
    assert budget < own or ids == HELLO["output_ids"]
