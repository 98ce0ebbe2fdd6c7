"""Files in the forms in which people have them, whole or damaged, through the real program."""

import errno
import json
import os
import re
import shutil
import struct
import subprocess

import pytest

from editing import INDEX, edit_json
from harness import DEVICE, EXPECTED, MODEL, PATIENCE, ROOT, SMALL, WINNOW, environment, winnow

HELLO = EXPECTED["chats"][0]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 7390328\n"
FULL = os.strerror(errno.ENOSPC)

as_windows_saves = pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])


def save(path, text, encoding):
    """With a byte-order mark and CRLF."""
    path.write_text("\ufeff" + text, encoding=encoding, newline="\r\n")
    return path


def generate(model, *arguments):
    return winnow("generate", model, "--prompt", "Hello", "--temperature", "0", *DEVICE, *SMALL, *arguments)


def failure(model):
    result = generate(model)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    return result.stderr.splitlines()[-1]


@pytest.fixture
def model(tmp_path):
    """A snapshot of links, as in the hub's cache, under a path with spaces."""
    blobs = shutil.copytree(ROOT / MODEL, tmp_path / "my cache/blobs", copy_function=shutil.copyfile)
    snapshot = tmp_path / "my cache/snapshots/my módel"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    return snapshot


@as_windows_saves
def test_a_model_as_python_and_windows_save_it(model, encoding):
    for path in model.glob("*.json"):
        settings = json.loads(path.read_text(encoding="utf-8"))
        if path.name.endswith("config.json"):
            settings |= {"note": 'a "NaN\\', "limits": [float("-inf"), float("inf")], "loss": float("nan")}
            settings |= {"max_position_embeddings": 32768.0}
        save(path, json.dumps(settings, indent=1, ensure_ascii=False), encoding)
    save(model / "chat_template.jinja", (model / "chat_template.jinja").read_text(encoding="utf-8"), encoding)
    result = generate(model)
    assert (result.stdout, "6 prompt tokens" in result.stderr) == (HELLO["text"] + "\n", True), result.stderr


@as_windows_saves
def test_a_config_file_as_people_write_it(model, tmp_path, encoding):
    text = f"""\
--- # Für 🌾
model: {model}   # With spaces.

max_model_len: '2048'
enforce-eager: yes
trust-remote-code: True
hf-overrides: {{limit: .inf}}
speculative-config: |
  {{"method": "mtp",
   "num_speculative_tokens": 2}}
max-num-seqs: 4"""
    result = winnow("plan", "--config", save(tmp_path / "my flags.yml", text, encoding), "--gpus", "8GiB", "--json")
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert [plan[key] for key in ("max_model_len", "max_num_seqs", "num_speculative_tokens")] == [2048, 4, 2]


@as_windows_saves
def test_json_lines_as_people_save_them(server, tmp_path, encoding):
    """With a blank line, the mark of a file that was appended, pandas' NaN, and no last line end."""
    prompts = ["Hello", "🌾 NaN\u2028b\r\n", "Αθήνα"]
    first, second, third = (json.dumps({"prompt": each, "score": float("nan")}, ensure_ascii=False) for each in prompts)
    path = save(tmp_path / "my prompts.jsonl", f"{first}\n\n\ufeff{second} \n{third}", encoding)
    flags = f"--base-url {server.url} --num-prompts 3 --custom-output-len 1 --repeats 1 --num-warmups 0".split()
    result = winnow("bench", "serve", *flags, "--dataset-path", path, "--result-filename", tmp_path / "my run.json")
    assert result.returncode == 0, result.stderr
    sent = json.loads((tmp_path / "my run.json").read_text())["repeats"][0]["requests"]
    assert [each["input_tokens"] for each in sent] == [
        server.json("/tokenize", {"prompt": p})["count"] for p in prompts
    ]


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / MODEL).iterdir()))
def test_each_file_is_named_when_it_is_cut_a_pointer_or_a_broken_link(model, name):
    path = model / name
    whole = path.read_bytes()
    if name != "chat_template.jinja":  # Half of one may well be one.
        path.write_bytes(whole[: len(whole) // 2])
        cause = "is cut short" if name.endswith(".safetensors") else ".*parse error at line"
        assert re.search(f"{re.escape(str(path))} {cause}", failure(model))
    path.write_text(LFS_POINTER)
    assert f"{path} is a Git LFS pointer" in failure(model)
    path.resolve().unlink()
    assert (f"{path}: No such file" if name.endswith(".safetensors") else f"{path} is a link to") in failure(model)


def edit_header(model, name, change):
    """`change` gets the header of the shard that holds the tensor. It must not lengthen it."""
    weight_map = json.loads((model / INDEX).read_text())["weight_map"]
    with (model / weight_map.pop(name)).open("r+b") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
        change(header)
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":")).encode().ljust(size))
    (model / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def test_a_missing_scale_is_named(model):
    name = "model.layers.2.mlp.experts.5.up_proj.weight_scale_inv"
    edit_header(model, name, lambda header: header.pop(name))
    assert f"{name} is missing" in failure(model)


def test_a_wrong_shape_is_named(model):
    name = "model.layers.1.self_attn.indexer.wk.weight"
    edit_header(model, name, lambda header: header[name]["shape"].reverse())
    assert f"{name} has shape [256, 128], but config.json implies [128, 256]" in failure(model)


@pytest.mark.parametrize("command", [("plan", "--gpus", "8GiB"), ("generate", "--prompt", "Hello", *DEVICE, *SMALL)])
def test_output_that_a_full_disk_loses_is_a_failure(command):
    with open("/dev/full", "w") as full:
        options = dict(cwd=ROOT, env=environment(), stdout=full, stderr=subprocess.PIPE, text=True, timeout=PATIENCE)
        result = subprocess.run([WINNOW, *command, MODEL], **options, check=False)
    assert (result.returncode, FULL in result.stderr) == (1, True), result.stderr


def test_a_record_that_a_full_disk_loses_is_a_failure(server, tmp_path):
    path = tmp_path / "record.json"
    path.symlink_to("/dev/full")
    load = f"--base-url {server.url} --num-prompts 1 --random-input-len 1 --random-output-len 1 --repeats 1".split()
    for arguments in (("bench", "serve", *load, "--result-filename"), ("verify", MODEL, "--report")):
        result = winnow(*arguments, path)
        assert (result.returncode, f"{path}: {FULL}" in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize("eos_token", ["<|user|>", {"content": "<|user|>", "special": True}], ids=["text", "object"])
def test_the_tokenizers_eos_token_ends_a_reply(model, serve, eos_token):
    """As for MiMo, whose config.json has none."""
    for name in ("config.json", "generation_config.json"):
        edit_json(model / name, eos_token_id=None)
    edit_json(model / "tokenizer_config.json", eos_token=eos_token)
    server = serve(model)
    options = dict(temperature=0, max_tokens=60, return_token_ids=True)
    (choice,) = server.chat("Hello", **options)["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (HELLO["output_ids"], "stop")
    assert server.chat("Hello", ignore_eos=True, **options)["choices"][0]["finish_reason"] == "length"
