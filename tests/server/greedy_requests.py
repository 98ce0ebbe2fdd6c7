"""Requests that cost a server far more than they cost their client."""

import json

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": [5], "max_tokens": 1}


def optional_properties(count, salt=""):
    properties = {f"{salt}p{i}": {"type": "integer"} for i in range(count)}
    return SHORT | {"guided_json": {"type": "object", "properties": properties}}


def endless_compile(salt=0):
    """Of a few kilobytes, which would take hours."""
    return SHORT | {"guided_regex": "(a?|b?)" * 3000 + str(salt)}


def slow_masks(salt=0):
    """It compiles at once, but it is so ambiguous that each mask takes longer than the last."""
    grammar = f'root ::= s "{salt}"\ns ::= s s s | s s | [a-z ]'
    return {"prompt": [5], "max_tokens": 300, "guided_grammar": grammar, "ignore_eos": True, "seed": 0}


def too_long(megabytes):
    return json.dumps({"messages": [{"role": "user", "content": "What time is it? " * (megabytes << 16)}]}).encode()


def many_logprobs(choices, tokens):
    fields = {"n": choices, "max_tokens": tokens, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "seed": 0}
    return {"messages": [{"role": "user", "content": "Hi"}], **fields}


def many_rules(prompts):
    stops = [f"{i:032}" for i in range(128)]
    biases = dict.fromkeys(map(str, range(1024)), 1)
    return {"prompt": [[5]] * prompts, "stop": stops, "logit_bias": biases, "stop_token_ids": [999] * 1024}
