"""What a new user is told: help, suggestions, completions, and models that cannot be served."""

import json
import re
import shlex
import subprocess

import pytest

from harness import ROOT, WINNOW, environment, winnow


def test_the_help_of_serve_opens_with_examples_and_hides_idle_flags():
    usual, whole = winnow("serve", "--help").stdout, winnow("serve", "--help=all").stdout
    assert usual.index("Examples:") < usual.index("Usage:") < usual.index("\nModel:") < usual.index("\nTLS:")
    assert ("--swap-space" in usual, "--help=all" in usual) == (False, True)
    assert "--swap-space" in whole


@pytest.mark.parametrize("command", ["serve", "plan", "chat"])
def test_the_examples_are_valid_command_lines(command):
    examples = re.findall(r"^  winnow (.*)", winnow(command, "--help").stdout, re.MULTILINE)
    assert examples
    for example in examples:
        assert winnow(*shlex.split(example, comments=True), "--help").returncode == 0


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("sevre m", "Did you mean serve?"),
        ("bench stpe", "Did you mean step?"),
        ("frobnicate", "'frobnicate' is not a command\n"),
        ("serve -m a.gguf", "Give MODEL first"),
        ("serve m -ngl 99", "--cpu-offload-gb auto"),
        ("serve m -c 4096", "--max-model-len"),
        ("serve m --ctx_size=4096", "--max-model-len"),
        ("serve m --jinja", "always on"),
    ],
)
def test_a_mistake_gets_a_suggestion(words, advice):
    result = winnow(*words.split())
    assert (result.returncode, advice in result.stderr) == (2, True), result.stderr


def test_gguf_is_named_with_what_is_read(tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF")
    for model in (tmp_path / "a.gguf", tmp_path, "acme/tiny-GGUF", "acme/tiny-GGUF:Q4_K_M"):
        assert re.search("GGUF format, which is not read.*safetensors", winnow("serve", model, "--port", "0").stderr)


@pytest.mark.parametrize("command", [("serve", "--port", "0"), ("plan",), ("generate", "--prompt", "a")])
@pytest.mark.parametrize("nest", ["text_config", "llm_config"])
def test_an_unsupported_model_type_is_the_cause(tmp_path, command, nest):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "other", nest: {"vocab_size": 5}}))
    assert re.search('model_type is "other".*glm_moe_dsa, glm5_next', winnow(*command, tmp_path).stderr)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_version_gives_the_commit():
    commit = re.fullmatch(r"winnow \d+\.\d+\.\d+ \(commit (\w{12})\)\n", winnow("--version").stdout)[1]
    assert subprocess.check_output(["git", "cat-file", "-t", commit], cwd=ROOT, text=True) == "commit\n"


@pytest.mark.parametrize(
    ("line", "candidates"),
    [
        ("se", ["serve"]),
        ("bench ''", ["step", "serve", "compare"]),
        ("serve m --max-num", ["--max-num-batched-tokens", "--max-num-seqs"]),
        ("serve ''", []),
    ],
)
def test_bash_completes_commands_and_flags(line, candidates):
    script = f'. packaging/completions/winnow.bash; COMP_WORDS=("$0" {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))'
    script += '; _winnow; echo "${COMPREPLY[@]}"'
    shown = subprocess.check_output(["bash", "-c", script, WINNOW], cwd=ROOT, env=environment(), text=True)
    assert shown.split() == candidates
