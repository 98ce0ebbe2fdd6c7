"""What a client sees of prefix caching."""

import random

import pytest

from harness import MODEL, THREE_DRAFTS

SHARED = random.Random(0).choices(range(1000), k=512)
FIELDS = {"max_tokens": 8, "ignore_eos": True, "seed": 1, "return_token_ids": True, "logprobs": 1}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def caching(serve):
    """In larger steps, a GPU may round a cold prompt in another way."""
    return serve(MODEL, *THREE_DRAFTS, "--enable-prompt-tokens-details", "--max-num-batched-tokens", "256")


def test_a_shared_start_is_reused_and_counted(caching):
    assert cached(caching.complete([*SHARED, 1, 2, 3], **FIELDS)) == 0
    warm = caching.complete([*SHARED, 4, 5, 6], n=2, **FIELDS)
    assert (cached(warm), warm["usage"]["prompt_tokens"]) == (448, 515)

    caching.wait_until_idle()
    metrics = caching.metrics()
    assert metrics["prefix_cache_queries_total"] == 3 * 515
    assert 2 * 448 <= metrics["prefix_cache_hits_total"] <= 448 + 512  # The second choice may follow the first.
    assert metrics["kv_cache_usage_perc"] == 0


def test_a_salt_keeps_requests_apart(caching):
    replies = [caching.complete([*SHARED, 1], cache_salt=salt, **FIELDS) for salt in ("a", "b", None, "a")]
    assert [cached(reply) for reply in replies] == [0, 0, 0, 512]
    assert replies[3]["choices"] == replies[0]["choices"]


def test_prompt_logprobs_are_complete_after_the_same_prompt(caching):
    first, second = (caching.complete(SHARED, echo=True, **FIELDS)["choices"][0]["logprobs"] for _ in range(2))
    assert len(second["token_logprobs"]) == 512 + 8
    assert second == first


def test_it_can_be_turned_off(serve):
    server = serve(MODEL, "--no-enable-prefix-caching", "--enable-prompt-tokens-details")
    assert [cached(server.complete(SHARED, **FIELDS)) for _ in range(2)] == [0, 0]
    assert server.metrics()["prefix_cache_queries_total"] == 0
