"""vLLM's command line, through `serve`."""

import json
import re
import shlex
import shutil

import pytest

from harness import DEVICE, EXPECTED, MODEL, ROOT, SMALL, THREE_DRAFTS, winnow

SYNTHETIC = ("--spec.num_speculative_tokens", "2", "--spec.rejection_sample_method", "synthetic")

HELLO = EXPECTED["chats"][0]


@pytest.mark.parametrize(
    ("command", "mentions"),
    [([], "generate"), (["serve"], "--speculative-config"), (["chat"], "--temperature"), (["bench", "step"], "A:B")],
)
def test_help(command, mentions):
    result = winnow(*command, "--help")
    assert result.returncode == 0
    assert mentions in result.stdout


@pytest.mark.parametrize(("arguments", "named"), [([], "serve"), (["bench"], "step"), (["srve"], "srve")])
def test_a_missing_command(arguments, named):
    result = winnow(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert named in result.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--hf-token", "secret"], "--hf-token"),
        (["--hf-token=secret"], "--hf-token"),
        (["--uds", "secret"], "--uds is not supported. The server listens only on TCP"),
        (["--scheduling-policy", "fair"], "--scheduling-policy"),
        (["--long-prefill-token-threshold", "-1"], "--long-prefill-token-threshold"),
        (["--kv-offloading-size", "-1"], "--kv-offloading-size"),
        (["--kv-offloading-backend", "lmcache"], "only native"),
        (["--kv-events-config", '{"end_point": "secret"}'], "the key end_point is not supported"),
        (["--kv-events-config.publisher", "kafka"], "publisher"),
        (["-dcp", "0"], "--decode-context-parallel-size"),
        (["-dp", "8", "-tp", "2"], "--data-parallel-size 8 would be served as -tp 16"),
        (["--logprobs-mode", "processed_logprobs"], "only raw_logprobs"),
        (["--runner", "pooling"], "only auto or generate"),
        (["--reasoning-config.reasoning_end_str", "Enough.</think>"], "but has reasoning_end_str"),
        (["--enable-lora"], "--enable-lora is not supported"),
        (["--lora-modules", "secret", "secret"], "--lora-modules is not supported"),
        (["--allowed-origins", "*"], "--allowed-origins must be a JSON list"),
        (["--root-path", "llm"], "--root-path"),
        (["--tool-call-parser", "mistral"], "--tool-call-parser"),
        (["--activation-dtype", "fp8"], "--activation-dtype"),
        (["--enforce-eagre"], "'--enforce-eagre' was not expected. Did you mean --enforce-eager?"),
        (["--max_modle_len=secret"], "Did you mean --max-model-len?"),
        (["--tokenizer-", "4"], "could be --tokenizer-mode or --tokenizer-revision"),
        (["--enforce-eager.now", "secret"], "--enforce-eager.now"),
        (["--speculative-config.methods", "mtp"], "methods"),
        (["--speculative-config" + ".a" * 40, "1"], "dotted parts"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--config", "a.yaml", "--config", "b.yaml"], "more than once"),
        (["-tp", "0"], "--tensor-parallel-size"),
        (["-pp=0"], "--pipeline-parallel-size"),
        (["--port", "70000"], "--port"),
        (["--port"], "--port"),
        (["--model", MODEL], "--model"),
        (["--kv-cache-dtype", "fp8_e5m2"], "--kv-cache-dtype"),
        (["--load-format", "gguf"], "--load-format"),
        (["--device", "tpu"], "--device"),
        (["--device-ids", "0,x"], "--device-ids"),
        (["--stall-timeout", "0"], "--stall-timeout"),
        (["--cuda-capability", "80"], "--cuda-capability"),
        (["--threads", "0"], "--threads"),
        (["--gpu-memory-utilization", "92"], "--gpu-memory-utilization"),
        *((["--max-model-len", size], "--max-model-len") for size in ("8x", "0", "1.5", "k", "nan", "4G")),
        (["-cc.cudagraph_mode", "HALF"], "FULL_DECODE_ONLY"),
        (["--speculative-config", "mtp"], "--speculative-config"),
        (["--speculative-config", '{"method": "eagle"}'], "method"),
        (["--speculative-config", '{"method": "ngram", "model": "a/b"}'], "model does not go with the method ngram"),
        (["--speculative-config", '{"prompt_lookup_min": 3, "prompt_lookup_max": 2}'], "prompt_lookup_max"),
        (["--speculative-config", '{"num_speculative_tokens": 0}'], "num_speculative_tokens"),
        (["--speculative-config", '{"num_speculative_token": 3}'], "num_speculative_token "),
        (["--speculative-config", '{"rejection_sample_method": "synthetic"}'], "rejection_sample_method"),
        (["--speculative-config", '{"synthetic_acceptance_length": 2}'], "rejection_sample_method"),
        ([*SYNTHETIC, "--spec.synthetic_acceptance_length", "3.5"], "from 1 to 3"),
        *(
            ([*SYNTHETIC, "--spec.synthetic_acceptance_rates", rates], "2 numbers from 1 down to 0")
            for rates in ("[1]", "[0.2, 0.3]", "[2, 1]", '[1, "a"]')
        ),
    ],
)
def test_a_bad_flag_is_refused_by_name(arguments, named):
    result = winnow("serve", MODEL, "--port", "0", *arguments)
    assert result.returncode == 2
    assert named in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "MODEL"),
        (["no/such-model"], "no/such-model"),
        (["tests"], "config.json"),
        ([MODEL, "--max-model-len", "1M"], "--max-model-len"),
        ([MODEL, "-dcp", "2"], "must divide --tensor-parallel-size, which is 1"),
        ([MODEL, "--kv-offloading-size", "0.0001"], "--kv-offloading-size must be at least two pages"),
        ([MODEL, "--kv-offloading-size", "200000"], "of KV cache needs"),
        ([MODEL, "--kv-events-config", '{"enable_kv_cache_events":true,"endpoint":"nowhere"}'], "connect to nowhere"),
        ([MODEL, "--chat-template", "missing.jinja"], "--chat-template"),
        ([MODEL, "--default-chat-template-kwargs", "[]"], "--default-chat-template-kwargs"),
        ([MODEL, "--generation-config", "tests"], "--generation-config"),
        ([MODEL, "--tokenizer", "tests"], "tokenizer.json"),
        ([MODEL, "--api-key", ""], "--api-key must not be empty"),
        ([MODEL, "--hf-overrides", "[]"], "--hf-overrides must hold a JSON object"),
        ([MODEL, "--hf-overrides.index_topk", "-1"], "--hf-overrides: index_topk is -1"),
        ([MODEL, "--hf-overrides.num_hidden_layers", "5"], "an entry for each of num_hidden_layers = 5"),
        ([MODEL, "--override-generation-config.top_p", "2"], "--override-generation-config: top_p is 2"),
        ([MODEL, "--override-generation-config.top_q", "1"], "top_q"),
    ],
)
def test_a_failure_to_start_names_its_cause(arguments, named):
    result = winnow("serve", *arguments, "--port", "0", *DEVICE)
    assert result.returncode == 1
    assert named in result.stderr


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize(
    ("contents", "cause"), [("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"), ("{{\n", "line 1")]
)
def test_a_damaged_text_file_is_refused_with_the_cause(tmp_path, name, contents, cause):
    shutil.copyfile(ROOT / MODEL / "tokenizer.json", tmp_path / "tokenizer.json")
    (tmp_path / name).write_text(contents)
    result = winnow("generate", MODEL, "--tokenizer", tmp_path, "--prompt", "Hi", "--max-tokens", "1", *DEVICE)
    assert result.returncode == 1
    assert cause in result.stderr


def test_a_busy_port_is_reported_before_the_model_is_read(server, tmp_path):
    (tmp_path / "config.json").write_text("broken")
    result = winnow("serve", tmp_path, "--port", str(server.port))
    assert result.returncode == 1
    assert f"port {server.port}: Address already in use" in result.stderr


def test_a_pasted_vllm_command_line(serve):
    line = (
        f"--model={MODEL} --served-model-name old --served_model_name first second_name -tp 8 -tp=1 -pp 1"
        " --max-model-len 8k --max_model_len=1K --max-num-batched-tokens 64 --num-gpu-blocks-override 40"
        " --gpu-memory-utilization 0.8 --kv-cache-dtype auto --dtype bfloat16 --enforce-eager --no-enforce-eager"
        " --trust-remote-code --no-enable-prefix-caching --block-size 64 --max-logprobs 30 --device-ids 0"
        " --default-chat-template-kwargs {} --scheduling-policy fcfs --logprobs-mode raw_logprobs --runner generate"
        " --load-format fastsafetensors --decode-context-parallel-size 1 --config-format hf --ignore-patterns a b"
        ' --reasoning-config {"reasoning_start_str":"<think>","reasoning_end_str":"</think>"}'
        ' --speculative_config {"method":"deepseek_mtp","num_speculative_tokens":2,"draft_sample_method":"greedy"}'
    )
    server = serve(*line.split())
    assert server.host == "127.0.0.1"
    assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [
        ("first", 1024),
        ("second_name", 1024),
    ]
    reply = server.chat("Hello", model="second_name", temperature=0, logprobs=True, top_logprobs=30)
    assert (reply["model"], reply["choices"][0]["message"]["reasoning"]) == ("first", "I should say what I am.")
    metrics = server.metrics()
    assert metrics['cache_config_info{block_size="64",enable_prefix_caching="False",num_gpu_blocks="40"}'] == 1
    assert metrics["spec_decode_num_draft_tokens_total"] == 2 * metrics["spec_decode_num_drafts_total"] > 0
    assert "--trust-remote-code has no effect" in server.log()
    assert "--max-model-len is given more than once" in server.log()


def settled(*arguments):
    result = winnow("plan", "--gpus", "8GiB", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    has_graphs = report["ranks"][0]["graph_bytes"] > 0
    return report["max_model_len"], report["max_num_seqs"], report["num_speculative_tokens"], has_graphs


@pytest.mark.parametrize(
    ("flags", "breakable", "mode"),
    [
        ("", "1", "FULL_AND_PIECEWISE"),
        ("", "0", "FULL_DECODE_ONLY"),
        ("-cc 3", "", "FULL_AND_PIECEWISE"),
        ("-cc.cudagraph_mode=piecewise", "0", "PIECEWISE"),
        ("-cc.cudagraph_mode=FULL", "", "FULL_AND_PIECEWISE"),
        ('--compilation-config {"cudagraph_mode":"NONE"}', "", "NONE"),
        ("--enforce-eager -cc.cudagraph_mode=FULL", "", "NONE"),
    ],
)
def test_graph_modes(flags, breakable, mode):
    result = winnow("plan", MODEL, "--gpus", "8GiB", "--json", *flags.split(), VLLM_USE_BREAKABLE_CUDAGRAPH=breakable)
    report = json.loads(result.stdout)
    assert (report["cudagraph_mode"], report["ranks"][0]["graph_bytes"] > 0) == (mode, mode != "NONE")


def test_prefixes_and_dotted_json():
    parts = "--speculative_config.num_speculative_tokens=2 --speculative-config.method mtp --spec.adaptive=False"
    rest = (MODEL, *THREE_DRAFTS, "--max-model", "1K", "--no-enf")
    assert settled("--served-model-name", "a", *parts.split(), *rest) == (1024, 256, 2, True)


def test_dotted_values_have_their_types(serve):
    kwargs = "--default-chat-template-kwargs"
    parts = f"{kwargs}.a.flag=False {kwargs}.a.size 2k {kwargs}.a.my_text x.y=z {kwargs}.a.list+ 1,b {kwargs}.a.list+ 2"
    expected = "{'flag': false, 'size': 2000, 'my_text': 'x.y=z', 'list': [1, 'b', 2]}"
    template = "{% if a != " + expected + " %}{{ raise_exception(a | tojson) }}{% endif %}Hello"
    serve(MODEL, *parts.split(), "--chat-template", template).chat("Hi", max_tokens=1)


def test_the_command_line_beats_the_config_file(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(
        f"model: {MODEL}\nmax_model_len: 2K\nmax-num-seqs: 4\nenforce-eager: true\ntrust-remote-code: false\n"
        "seed:\nserved-model-name: [a, b]\nspeculative-config:\n  method: mtp\n  num_speculative_tokens: 2\n"
    )
    assert settled("--config", path) == (2048, 4, 2, False)
    assert settled(MODEL, "--max-num-seqs", "5", "--no-enforce-eager", "--config", path) == (2048, 5, 2, True)
    assert settled("--config", path, "--speculative-config.method", "mtp")[2] == 1
    assert "seed has no value" in winnow("plan", "--config", path).stderr


@pytest.mark.parametrize(
    ("contents", "named"),
    [
        ("- a", "must be a YAML map"),
        ("port: [", "line 1"),
        ("max-modle-len: secret", "Did you mean --max-model-len?"),
        ("enforce-eager: 3", "true or false"),
        ("config: other.yaml", "another"),
        ("port: 70000", "--port"),
        ("served-model-name: []", "served-model-name"),
        *((f"api-key: {value}", "api-key has no value") for value in ("", "#secret", "&secret", "!secret", "~")),
        ("api-key:\n- a\n- #secret", "api-key has no value"),
        ("api-key: !env secret", "api-key has no value"),
        ("allowed-origins:", "allowed-origins has no value"),
        ("api-key: secret\napi_key: other", "twice"),
        ("port: 1\n---\napi-key: secret", "several YAML documents"),
        *((f"served-model-name: {quote}m\napi-key: secret\n", "error at line") for quote in "'\""),
        ("served-model-name:\n  api-key: secret", "indented"),
        ("served-model-name: m\n  api-key:secret", "indented"),
        ("api-kye:", "Did you mean --api-key?"),
        ("kernel-config: &a {b: *a}", "nested"),
        ("speculative-config: {num_speculative_tokens: '3'}", "num_speculative_tokens"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, contents, named):
    (tmp_path / "serve.yaml").write_text(contents)
    result = winnow("plan", MODEL, "--config", tmp_path / "serve.yaml")
    assert result.returncode == 2
    assert named in result.stderr
    assert "secret" not in result.stderr


def test_the_host_comes_from_the_flag_or_else_the_environment(serve):
    assert serve(MODEL, "--host", "127.0.0.1", WINNOW_HOST="127.0.0.2").host == "127.0.0.1"
    server = serve(MODEL, WINNOW_HOST="127.0.0.2")
    assert (server.host, server.fetch("/health")[0]) == ("127.0.0.2", 200)


def test_a_config_alone_serves_token_ids(serve, tmp_path):
    shutil.copy(ROOT / MODEL / "config.json", tmp_path)
    server = serve(
        tmp_path, "--load-format", "dummy", "--skip-tokenizer-init", "--max-model-len", "0.1k", *THREE_DRAFTS
    )
    (choice,) = server.complete([5] * 90, ignore_eos=True, logprobs=0, return_token_ids=True)["choices"]
    assert (choice["text"], len(choice["token_ids"])) == ("", 10), "the default limit shrinks to fit the context"
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]

    for path, body, field in [
        ("/v1/completions", {"prompt": "text"}, "prompt"),
        ("/v1/completions", {"prompt": [5], "stop": "text"}, "stop"),
        ("/v1/chat/completions", HELLO["request"], "messages"),
    ]:
        status, data = server.fetch(path, body)
        assert (status, json.loads(data)["error"]["param"]) == (400, field)


def test_flags_that_have_no_effect_say_so(serve):
    line = "-O3 -cc.mode=3 --cudagraph-capture-sizes 1 2 4 -q fp8 --no-enable-lora --swap-space=16"
    log = serve(MODEL, *line.split(), VLLM_USE_DEEP_GEMM="secret").log()
    idle = {"optimization-level", "compilation-config", "cudagraph-capture-sizes", "quantization", "swap-space"}
    assert sorted(re.findall(r"--(\S+) has no effect", log)) == sorted(idle)
    assert "These variables have no effect: VLLM_USE_DEEP_GEMM\n" in log


@pytest.mark.parametrize(
    ("level", "logged"),
    [("", {"info", "warning"}), ("DEBUG", {"info", "warning"}), ("warning", {"warning"}), ("CRITICAL", set())],
)
def test_the_log_level(level, logged):
    flags = ("--prompt", "Hello", "--max-tokens", "1", *SYNTHETIC, "--spec.synthetic_acceptance_length", "2")
    result = winnow("generate", MODEL, *DEVICE, *SMALL, *flags, VLLM_LOGGING_LEVEL=level)
    assert result.returncode == 0
    assert set(re.findall(r"^(info|warning) ", result.stderr, re.MULTILINE)) == logged


def test_an_unknown_log_level_is_refused():
    result = winnow("plan", MODEL, "--gpus", "8GiB", VLLM_LOGGING_LEVEL="loud")
    assert result.returncode == 1
    assert re.search("VLLM_LOGGING_LEVEL must be .*WARNING.*'loud'", result.stderr)


def test_fewer_layers_keep_their_weights_and_the_draft_layer(serve, tmp_path):
    """The reference is a copy without the last layer's tensors, which has the draft layer's in their place."""
    config = json.loads((ROOT / MODEL / "config.json").read_text())
    patch = {"num_hidden_layers": 3, "index_topk": 64, "eos_token_id": 5}
    lists = {key: config[key][:3] for key in ("indexer_types", "mlp_layer_types") if key in config}
    shutil.copytree(ROOT / MODEL, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    (tmp_path / "config.json").write_text(json.dumps(config | patch | lists).replace("layers.4.", "layers.3."))

    def renamed(table):
        kept = {name: value for name, value in table.items() if not name.startswith("model.layers.3.")}
        return {name.replace("model.layers.4.", "model.layers.3."): value for name, value in kept.items()}

    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": renamed(json.loads(index.read_text())["weight_map"])}))
    for shard in tmp_path.glob("*.safetensors"):
        data = shard.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header, body = renamed(json.loads(data[8:start])), b""
        for tensor in (value for name, value in header.items() if name != "__metadata__"):
            begin, end = tensor["data_offsets"]
            tensor["data_offsets"] = [len(body), len(body) + end - begin]
            body += data[start + begin : start + end]
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        shard.write_bytes(len(text).to_bytes(8, "little") + text + body)

    def observe(server):
        choice = server.complete(EXPECTED["scored"][0]["ids"], temperature=0, logprobs=0, ignore_eos=True)["choices"]
        ended = server.complete([6], allowed_token_ids=[5])["choices"][0]["finish_reason"]
        return choice, ended, server.metrics()["spec_decode_num_accepted_tokens_total"]

    overridden = observe(serve(MODEL, "--hf-overrides", json.dumps(patch), *THREE_DRAFTS))
    assert overridden == observe(serve(tmp_path, *THREE_DRAFTS))
    assert overridden[1] == "stop"


def test_the_generation_config_is_overridden_key_by_key(serve, server):
    other = serve(MODEL, "--override-generation-config", '{"temperature": 3, "max_new_tokens": 12}')
    expected = server.chat("Hello", seed=1, temperature=3, max_tokens=12, ignore_eos=True)["choices"]
    assert other.chat("Hello", seed=1, ignore_eos=True)["choices"] == expected


GUIDE = (ROOT / "docs/vllm.md").read_text(encoding="utf-8")


def test_the_guide_has_every_flag_of_serve():
    source = (ROOT / "src/cli/flags/vllm_flags.cc").read_text(encoding="utf-8")
    refused = " ".join(re.findall(r'"([a-z\d=*|_ -]+)"', source.partition("kRefused[]")[2].partition("};")[0]))
    listed = re.findall(r"^  --(?:\[no-\])?([\w-]+)", winnow("serve", "--help=all").stdout, re.MULTILINE)
    flags = {*listed, *re.findall(r"([a-z-]+)\S*", refused)}
    assert len(flags) > 100
    assert flags - set(re.findall(r"`--([\w-]+)", GUIDE)) == set()


@pytest.mark.parametrize(("gpus", "model", "line"), re.findall(r"\(plan: (.+); (\S+)\)\n\n```sh\n([^`]+)```", GUIDE))
def test_the_guides_recipes_fit(gpus, model, line):
    flags = shlex.split(line.replace("\\\n", ""))[3:]
    result = winnow("plan", model, *gpus.split(), *flags)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "line",
    [
        "bench/glm-5.2-fp8 --gpus 8x139GiB --served-model-name glm-5.2 -tp 8 --port 8300 --kv-cache-dtype fp8_e4m3"
        " --max-model-len 16384 --max-num-seqs 256 --max-num-batched-tokens 16384 --no-enable-prefix-caching"
        ' --gpu-memory-utilization 0.85 --speculative-config {"method":"mtp","num_speculative_tokens":5}'
        ' --kernel-config {"enable_flashinfer_autotune":false}',
        "--model bench/glm-5.2-int4-int8mix --gpus 8x80GiB --cuda-capability 8.0 --pipeline-parallel-size 8"
        " --tensor-parallel-size 1 --max-model-len 16384 --gpu-memory-utilization 0.80 --block-size 64 --enforce-eager"
        ' --kv-cache-dtype auto --trust-remote-code --speculative-config {"method":"mtp","num_speculative_tokens":1}',
    ],
)
def test_lines_that_vllms_users_run_fit_as_they_stand(line):
    result = winnow("plan", *line.split())
    assert result.returncode == 0, result.stdout + result.stderr
