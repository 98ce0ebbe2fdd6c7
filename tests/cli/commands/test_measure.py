"""`bench serve`, `bench compare` and `eval gsm8k`, against winnow and against a scripted server."""

import contextlib
import http.server
import json
import socket
import threading

import numpy as np
import pytest

from harness import EXPECTED, MODEL, PATIENCE, winnow


def run(tmp_path, *arguments, status=0, **variables):
    """The record, and what was printed."""
    result = winnow(*arguments, "--result-dir", tmp_path, "--result-filename", "run.json", **variables)
    assert result.returncode == status, result.stderr
    return json.loads((tmp_path / "run.json").read_text()), result.stdout + result.stderr


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@contextlib.contextmanager
def scripted(answer):
    """A server with no more than OpenAI's routes. `answer` takes a request to a status and a body."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*((200, '{"data": [{"id": "m"}]}') if self.path == "/v1/models" else (404, "")))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            self.reply(*answer(body))

        def reply(self, status, text):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield ("--port", str(server.server_port)), requests
        finally:
            server.shutdown()


def stream(*chunks):
    return 200, "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks) + "data: [DONE]\r\n\r\n"


WORD, USAGE = {"choices": [{"text": ""}]}, {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 7}}


def test_the_figures_follow_from_the_saved_times(server, tmp_path):
    flags = "--num-prompts 5 --max-concurrency 2 --random-input 40 --random-prefix-len 9 --random-output-len 12"
    record, printed = run(tmp_path, "bench", "serve", "--base-url", server.url + "/v1", *flags.split())
    assert len(record["repeats"]) == 3
    for repeat in record["repeats"]:
        figures, requests = repeat["figures"], repeat["requests"]
        assert [(each["input_tokens"], each["output_tokens"]) for each in requests] == [(49, 12)] * 5
        times = [np.array(each["chunks"]) * 1000 for each in requests]
        latencies = {
            "ttft": [each[0] for each in times],
            "e2el": [each[-1] for each in times],
            "tpot": [(each[-1] - each[0]) / 11 for each in times],
            "itl": np.concatenate([np.diff(each) for each in times]),
        }
        for name, values in latencies.items():
            ours = [figures[f"{kind}_{name}_ms"] for kind in ("mean", "median", "p99")]
            assert ours == pytest.approx([np.mean(values), *np.percentile(values, [50, 99])])
        assert figures["output_throughput"] == pytest.approx(60 / figures["duration"])
        assert figures["total_token_throughput"] == pytest.approx(305 / figures["duration"])
        spans = [(each["sent"], each["sent"] + each["chunks"][-1]) for each in requests]
        assert max(sum(begin <= at < end for begin, end in spans) for at, _ in spans) == 2
        assert figures["duration"] >= max(end for _, end in spans)

    each = sorted(repeat["figures"]["mean_ttft_ms"] for repeat in record["repeats"])
    assert record["summary"]["mean_ttft_ms"] == {"min": each[0], "median": each[1], "max": each[2]}
    assert f"{'Mean TTFT (ms)':32}{each[1]:12.2f}{each[0]:12.2f}{each[2]:12.2f}\n" in printed
    assert record["command"][1:3] == ["bench", "serve"]
    assert record["client_hardware"]["cores"] > 0
    assert record["server"]["model"]["root"] == MODEL


def test_acceptance_is_the_change_in_the_servers_counters(server, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": "Hello"}, {"prompt": "Hello", "output_tokens": 5}])
    server.chat("Tell me a story.", max_tokens=20)
    server.wait_until_idle()
    before = server.metrics()
    flags = "--backend openai-chat --temperature 0 --num-prompts 3 --repeats 1 --num-warmups 0 --metadata gpu=a=b"
    record, _ = run(tmp_path, "bench", "serve", "--port", str(server.port), "--dataset-path", data, *flags.split())
    change = {name.removeprefix("spec_decode_num_"): value - before[name] for name, value in server.metrics().items()}
    (repeat,) = record["repeats"]
    whole = len(EXPECTED["chats"][0]["output_ids"])
    assert [each["output_tokens"] for each in repeat["requests"]] == [whole, 5, whole]
    accepted, rounds = change["accepted_tokens_total"], change["drafts_total"]
    figures = repeat["figures"]
    assert figures["spec_decode_acceptance_rate"] == pytest.approx(100 * accepted / change["draft_tokens_total"])
    assert figures["spec_decode_acceptance_length"] == pytest.approx(1 + accepted / rounds)
    last = change['accepted_tokens_per_pos_total{position="2"}']
    assert figures["spec_decode_position_2_rate"] == pytest.approx(100 * last / rounds)
    assert record["metadata"] == {"gpu": "a=b"}


def test_what_another_server_is_sent(tmp_path):
    flags = "--num-prompts 20 --repeats 2 --num-warmups 0 --random-input-len 5 --random-range-ratio 0.5"
    with scripted(lambda _: stream(WORD, WORD, USAGE)) as (address, requests):
        extra = ("--tokenizer", MODEL, "--extra-body", '{"min_p": 0.1}', "--request-rate", "200")
        record, _ = run(tmp_path, "bench", "serve", *address, *flags.split(), *extra, OPENAI_API_KEY="secret")
    assert {(path, key) for path, key, _ in requests} == {("/v1/completions", "Bearer secret")}
    assert len({body.pop("prompt") for *_, body in requests}) == 40
    limits = {body.pop("max_tokens") for *_, body in requests}
    assert 64 <= min(limits) < 128 < max(limits) <= 192
    fixed = {"model": "m", "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, "min_p": 0.1}
    assert all(body == fixed for *_, body in requests)
    assert {len(each["chunks"]) for each in record["repeats"][0]["requests"]} == {2}
    assert "secret" not in json.dumps(record)
    assert not any(name.startswith("spec") for name in record["summary"])


def test_requests_overlap_unless_they_are_limited(tmp_path):
    everyone = threading.Barrier(4, timeout=PATIENCE)
    with scripted(lambda _: (everyone.wait(), stream(WORD, USAGE))[1]) as (address, _):
        flags = ("--tokenizer", MODEL, "--num-prompts", "4", "--num-warmups", "0")
        assert run(tmp_path, "bench", "serve", *address, *flags)[0]["summary"]["completed"]["min"] == 4


def test_failed_requests_are_counted_and_fail_the_run(tmp_path):
    replies = {"a": stream(WORD, USAGE), "b": (503, "busy"), "c": stream(WORD, {"error": "lost"}), "d": stream(WORD)}
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": prompt} for prompt in replies])
    with scripted(lambda body: replies[body["prompt"]]) as (address, _):
        record, printed = run(tmp_path, "bench", "serve", *address, "--dataset-path", data, "--num-prompts=4", status=1)
    errors = [each["error"] for each in record["repeats"][0]["requests"]]
    assert errors == [None, "status 503: busy", '"lost"', "The stream ended without usage"]
    assert [record["summary"][name]["median"] for name in ("completed", "failed", "total_output_tokens")] == [1, 3, 7]
    assert "The first: status 503: busy" in printed


def test_two_runs_are_compared(tmp_path):
    def save(name, prompts, **figures):
        summary = {key: dict(zip(("min", "median", "max"), values, strict=True)) for key, values in figures.items()}
        record = {"workload": {"num_prompts": prompts}, "summary": summary, "repeats": [{}] * 3}
        return write_lines(tmp_path / name, [record])

    before = save("a", 5, mean_ttft_ms=(9, 10, 11), output_throughput=(90, 100, 110), failed=(0, 0, 0), own=(1, 1, 1))
    after = save("b", 6, mean_ttft_ms=(4, 5, 6), output_throughput=(100, 125, 130), failed=(0, 0, 0))
    result = winnow("bench", "compare", before, after)
    assert [" ".join(line.split()) for line in result.stdout.splitlines()[1:5]] == [
        "Mean TTFT (ms) 10.00 5.00 -50.0% *",
        "Output throughput (/s) 100.00 125.00 +25.0%",
        "Failed 0.00 0.00",
        "",
    ]
    assert "differ in num_prompts: 5 and 6" in result.stderr


# The label, the reply, and whether that is right, wrong or (None) invalid.
SCORING = [
    ("#### 1,200", "So 3 * 400 = $1200.", True),
    ("#### -5", "It is 5", True),
    ("#### 50", "2.50", True),
    ("#### 0", "1.00", True),
    ("#### 7", "7, or perhaps 8", False),
    ("#### 5", "1.05", None),
    ("#### 5", "five", None),
    ("#### 6", "FAIL", None),
]


@pytest.mark.parametrize("chat", [False, True])
def test_gsm8k_is_asked_and_scored_as_vllm_does(tmp_path, chat):
    data = write_lines(
        tmp_path / "test.jsonl", [{"question": str(i), "answer": row[0]} for i, row in enumerate(SCORING)]
    )
    write_lines(tmp_path / "train-a.jsonl", [{"question": f"q{i}", "answer": f"<<1>>\n#### {i}"} for i in range(6)])

    def answer(body):
        prompt = body["messages"][0]["content"] if chat else body["prompt"]
        text = SCORING[int(prompt.removesuffix("\nAnswer:")[-1])][1]
        choice = {"message": {"content": text, "reasoning": "9"}} if chat else {"text": text}
        choice["finish_reason"] = "length" if text == "five" else "stop"
        return 500 if text == "FAIL" else 200, json.dumps({"choices": [choice], "usage": {"completion_tokens": 3}})

    with scripted(answer) as (address, requests):
        flags = ("--data", data, "--max-concurrency", "1", *["--chat"] * chat)
        record, printed = run(tmp_path, "eval", "gsm8k", *address, *flags, status=1)
    prompt = "".join(f"Question: q{i}\nAnswer: <<1>>\n#### {i}\n\n" for i in range(5)) + "Question: 0\nAnswer:"
    asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    stop = ["Question", "Assistant:", "<|separator|>"]
    assert requests[0][2] == {"model": "m", "temperature": 0, "max_tokens": 256, "seed": 42, "stop": stop, **asked}
    verdicts = [each["number"] and each["number"] == each["label"] for each in record["answers"]]
    assert verdicts == [row[2] for row in SCORING]
    assert "Accuracy  50.0% ± 17.7 (4 of 8)\nInvalid   3\nCapped    1\nOutput    21 tokens" in printed


def test_gsm8k_on_the_bundled_model(server, tmp_path):
    question = EXPECTED["chats"][3]["request"]["messages"][0]["content"]
    data = write_lines(tmp_path / "test.jsonl", [{"question": question, "answer": "#### 77"}] * 3)
    flags = ("--port", str(server.port), "--data", data, "--num-shots", "0", "--num-questions", "2", "--chat")
    record, printed = run(tmp_path, "eval", "gsm8k", *flags)
    direct = server.chat(f"Question: {question}\nAnswer:", temperature=0, max_tokens=256)["choices"][0]["message"]
    assert [each["text"] for each in record["answers"]] == [direct["content"] or ""] * 2
    assert "% accepted" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench serve", "Cannot list the models at http://127.0.0.1:"),
        ("bench serve --dataset-name custom", "--dataset-path"),
        ("bench serve --dataset-path BAD", "line 2: prompt is required"),
        ("bench serve --metadata gpu", "KEY=VALUE"),
        ("bench serve --result-dir BAD", "Cannot write"),
        ("bench serve --num-prompts 0", "--num-prompts must be"),
        ("bench serve --request-rate 0", "--request-rate must be"),
        ("eval gsm8k", "--data is required"),
        ("eval gsm8k --data BAD", "line 2: question is required"),
        ("eval gsm8k --data GOOD", "--train is required"),
        ("eval gsm8k --data GOOD --train GOOD", "--num-shots is 5"),
        ("bench compare GOOD GOOD", "was not saved by"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, cause):
    row = {"prompt": "a", "question": "a", "answer": "1"}
    files = {"GOOD": write_lines(tmp_path / "good", [row]), "BAD": write_lines(tmp_path / "bad", [row, {}])}
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = [] if "compare" in arguments else ["--port", str(unanswered.getsockname()[1])]
        result = winnow(*(files.get(word, word) for word in arguments.split()), *address)
    assert result.returncode != 0
    assert cause in result.stderr


def test_a_password_in_the_url_is_sent_but_not_saved(tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "a"}])
    with scripted(lambda _: stream(WORD, WORD, USAGE)) as ((_, port), requests):
        url = f"--base-url=http://me:hunter2@127.0.0.1:{port}/v1"
        record, printed = run(tmp_path, "bench", "serve", url, "--dataset-path", prompts, "--num-prompts", "1")
    assert {key for _, key, _ in requests} == {"Basic bWU6aHVudGVyMg=="}
    assert f"--base-url=http://127.0.0.1:{port}/v1" in record["command"]
    assert "hunter2" not in json.dumps(record) + printed
