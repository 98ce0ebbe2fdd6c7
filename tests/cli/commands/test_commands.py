"""`generate`, `chat` and `bench step`."""

import json
import re
import statistics

import pytest

from harness import DEVICE, EXPECTED, MODEL, SMALL, THREE_DRAFTS, winnow

HELLO = EXPECTED["chats"][0]


def run(*arguments, stdin=""):
    result = winnow(*arguments, *DEVICE, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result


def generate(*arguments):
    return run("generate", MODEL, *SMALL, *arguments)


def bench(*arguments):
    (line,) = run("bench", "step", MODEL, "--load-format", "dummy", "--json", *arguments).stdout.splitlines()
    return json.loads(line)


def test_generate_prints_the_answer_and_reports_apart():
    result = generate("--prompt", "Hello", "--temperature", "0", *THREE_DRAFTS)
    assert result.stdout == HELLO["text"] + "\n"
    report = re.search(r"6 prompt tokens in .* 50 tokens at [\d.]+ tokens/s; ([\d.]+)% of \d+ drafts", result.stderr)
    assert report, result.stderr
    assert 50 < float(report[1]) <= 100


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla"])
def test_every_cache_type_gives_the_answer(dtype):
    result = generate("--prompt", "Hello", "--temperature", "0", "--kv-cache-dtype", dtype, *THREE_DRAFTS)
    assert result.stdout == HELLO["text"] + "\n"


def test_a_pipeline_gives_the_answer():
    flags = ("--prompt", "Hello", "--temperature", "0", "-pp", "2", "--device-ids", "0,0", *THREE_DRAFTS)
    result = winnow("generate", MODEL, *SMALL, *DEVICE, *flags, VLLM_PP_LAYER_PARTITION="1,3")
    assert result.stdout == HELLO["text"] + "\n"
    assert "Loading layers 1-3" in result.stderr


def test_synthetic_acceptance_warns_and_keeps_to_its_length():
    config = {"num_speculative_tokens": 4, "rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
    result = generate("--prompt", "Hello", "--temperature", "0", "--max-tokens", "9", "--spec", json.dumps(config))
    assert "THE TEXT IS MEANINGLESS" in result.stderr
    assert "2.00 tokens a step" in result.stderr


def test_generate_continues_raw_text():
    prompt = "[gMASK]<sop><|user|>Hello<|assistant|><think>"
    result = generate("--raw", "--prompt", prompt, "--temperature", "5", "--top-k", "1", "--max-tokens", "3")
    assert result.stdout == "I should say\n"
    assert "drafts" not in result.stderr.splitlines()[-1]


def test_a_prompt_that_looks_like_a_flag_is_left_alone():
    flags = ("--temperature", "0", "--max_tokens", "1", "--raw")
    apart, joined = generate("--prompt", "-tp", *flags), generate("--prompt=-tp", *flags)
    assert re.findall(r"\d+ prompt tokens", apart.stderr) == re.findall(r"\d+ prompt tokens", joined.stderr) != []


def test_generate_makes_room_for_one_sequence():
    result = run("generate", MODEL, "--prompt", "Hello", "--max-tokens", "1", "--max-model-len", "1K")
    assert "of cache for 1024 tokens" in result.stderr


def test_generate_follows_its_seed():
    story = ("--prompt", "Tell me a story about a fox.", "--max-tokens", "40", "--seed")
    assert generate(*story, "1").stdout == generate(*story, "1", *THREE_DRAFTS).stdout != generate(*story, "2").stdout


def test_chat_sends_what_a_client_of_the_server_would(server):
    turns = ["Repeat: elk duck", "Hello"]
    flags = ("--temperature", "0", "--system", "Be brief.", "--max-tokens", "60", *SMALL, *THREE_DRAFTS)
    result = run("chat", MODEL, *flags, stdin="\n\n".join(turns))

    messages, answers, lengths = [{"role": "system", "content": "Be brief."}], "", []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        reply = server.chat(messages, temperature=0, max_tokens=60)
        answer = reply["choices"][0]["message"]
        messages.append({"role": "assistant", "content": answer["content"]})
        answers += f"{answer['reasoning']}</think>{answer['content']}\n"
        lengths.append(str(reply["usage"]["prompt_tokens"]))
    assert result.stdout == answers
    assert re.findall(r"(\d+) prompt tokens", result.stderr) == lengths


def test_bench_step_reports_its_figures():
    timing = bench("--layers", "1:3", "--context", "256")
    assert timing["device"]
    assert timing["steps"] >= 50
    assert len(timing["repeats_ms"]) == 3
    assert timing["ms_per_step"] == statistics.median(timing["repeats_ms"]) > 0
    assert timing["spread_ms"] == pytest.approx(max(timing["repeats_ms"]) - min(timing["repeats_ms"]))
    assert timing["read_gb_per_s"] > 0
    assert timing["distinct_experts"] == 2
    assert "kernels_per_layer" in timing

    for more in ("--rows", "3"), ("--batch", "3"):
        wider = bench("--layers", "1:3", "--context", "256", *more)
        assert 2 < wider["distinct_experts"] <= 6
        assert wider["floor_bytes"] > timing["floor_bytes"]


def test_bench_step_times_a_prefill_and_a_round():
    assert bench("--layers", "1:2", "--context", "32", "--prefill")["distinct_experts"] > 6
    summary = run("bench", "step", MODEL, "--layers", "3:4", "--context", "64", *THREE_DRAFTS).stdout
    assert re.search(r"^Step +[\d.]+ ms.*\nFloor +[\d.]+ ms", summary, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", MODEL], "--prompt"),
        (["generate", MODEL, *SMALL, "--prompt", "Hello", "--top-p", "2"], "top_p"),
        (["bench", "step", MODEL, "--layers", "3"], "--layers"),
        (["bench", "step", MODEL, "--layers", "2:9"], "layers 2:9"),
        (["bench", "step", MODEL, "-tp", "8"], "--tensor-parallel-size"),
    ],
)
def test_mistakes_are_named(arguments, named):
    result = winnow(*arguments, *DEVICE)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert named in result.stderr
