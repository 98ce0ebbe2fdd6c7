"""What a client sees of priorities, and of vLLM's data-parallel recipes."""

import contextlib

import pytest

from harness import ENDLESS, EXPECTED, MODEL, THREE_DRAFTS, wait_until

HELLO = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
}


def test_an_urgent_request_of_any_protocol_passes_one_that_runs(serve):
    server = serve(MODEL, "--max-num-seqs", "1", "--scheduling-policy", "priority")
    with contextlib.closing(server.send("/v1/completions", ENDLESS)):
        for preemptions, (path, body) in enumerate(REQUESTS.items(), 1):
            wait_until(lambda: server.metrics()["num_requests_running"] == 1)
            server.json(path, body | {"priority": -1})
            assert server.metrics()["num_preemptions_total"] == preemptions
    for priority in ("high", 1.5, 2**31):
        status, reply = server.fetch("/v1/completions", REQUESTS["/v1/completions"] | {"priority": priority})
        assert (status, b"priority" in reply) == (400, True)


@pytest.mark.parametrize("priority", [-1, "high"])
def test_by_default_a_priority_has_no_effect(server, priority):
    assert server.complete("Hi", max_tokens=1, priority=priority)["choices"]


def test_a_data_parallel_recipe_is_served_by_ranks_that_divide_the_cache(serve):
    server = serve(MODEL, "-dp", "2", "--enable-expert-parallel", "--device-ids", "0,0", *THREE_DRAFTS)
    assert "-dp 2 is served as -tp 2 -dcp 2 --max-num-seqs 16" in server.log()
    chat = max(EXPECTED["chats"], key=lambda chat: len(chat["prompt_ids"]))
    reply = server.chat(**chat["request"], temperature=0, return_token_ids=True)
    assert reply["choices"][0]["token_ids"] == chat["output_ids"]
    assert any('block_size="128"' in name for name in server.metrics())
