"""The real Claude Code and Codex, against a scripted model. tools/test-agents runs this with only loopback."""

import base64
import importlib.util
import os
import socket
import subprocess
from pathlib import Path

import pytest

from harness import MODEL, PATIENCE
from scripted_model import ScriptedModel, Turn, call

pytestmark = pytest.mark.skipif("WINNOW_TEST_AGENTS" not in os.environ, reason="run tools/test-agents")

CONTEXT = 16384
PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==")


def program(package, path):
    return Path(importlib.util.find_spec(package).origin).parent / path


class Agent:
    def __init__(self, model, folder):
        self.model, self.home, self.work = model, folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        self.has_run = False

    def run(self, prompt, *turns):
        """Every run but the first resumes the conversation. Returns what the agent prints."""
        self.model.turns[:] = [each if isinstance(each, Turn) else Turn(each) for each in turns]
        variables = {"PATH": os.environ["PATH"], "HOME": str(self.home), **self.variables()}
        options = dict(cwd=self.work, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        result = subprocess.run(self.command(prompt), timeout=PATIENCE, check=False, **options)
        self.has_run = True
        print(result.stdout, result.stderr[-800:], [exchange.status for exchange in self.model.exchanges])
        return result.stdout


class ClaudeCode(Agent):
    def variables(self):
        return {
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": "none",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def command(self, prompt):
        flags = ["--system-prompt", "Be brief.", "--tools", "Read", *["--continue"] * self.has_run]
        return [program("claude_agent_sdk", "_bundled/claude"), *flags, "--print", prompt]

    def read(self, name):
        return call("Read", file_path=self.work / name)

    view = read


class Codex(Agent):
    def variables(self):
        return {}

    def command(self, prompt):
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / "instructions.md").write_text("Be brief.")
        (self.home / ".codex/config.toml").write_text(f"""
            model = "glm"
            model_provider = "winnow"
            model_context_window = {CONTEXT}
            model_auto_compact_token_limit = {CONTEXT * 3 // 4}
            model_instructions_file = "{self.home / "instructions.md"}"
            sandbox_mode = "danger-full-access"  # It only reads the test's own files, and its sandbox cannot be nested.
            analytics.enabled = false
            check_for_update_on_startup = false
            agents.enabled = false
            [model_providers.winnow]
            name = "winnow"
            base_url = "{self.model.url}/v1"
            stream_max_retries = 1
        """)
        resume = ["resume", "--last"] * self.has_run
        return [program("codex_cli_bin", "bin/codex"), "exec", "--skip-git-repo-check", *resume, prompt]

    def read(self, name):
        return call("exec_command", cmd=f"cat {name}")

    def view(self, name):
        return call("view_image", path=self.work / name)


@pytest.fixture(params=[ClaudeCode, Codex])
def agent(request, serve, tmp_path):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the agents must have no network but loopback"
    flags = ("--served-model-name", "*", "--max-model-len", str(CONTEXT), "--hf-overrides", '{"num_hidden_layers": 1}')
    with ScriptedModel(serve(MODEL, *flags)) as model:
        yield request.param(model, tmp_path)
        model.shutdown()


def all_were_answered(agent):
    return {exchange.status for exchange in agent.model.exchanges} == {200}


def test_a_tool_loop_and_a_resume(agent):
    (agent.work / "note.txt").write_text("The code is 4821.")
    assert "It is 4821." in agent.run("What is the code?", agent.read("note.txt"), "<think>So.</think>It is 4821.")
    assert "Done." in agent.run("Thanks.")
    assert all(text in agent.model.exchanges[-1].request for text in ("The code is 4821.", "It is 4821.", "Thanks."))
    assert all_were_answered(agent)


def test_an_image(agent):
    (agent.work / "plan.png").write_bytes(PNG)
    assert "Done." in agent.run("Look at plan.png.", agent.view("plan.png"))
    assert "Done." in agent.run("Go on.")
    assert "iVBORw0KGgo" in agent.model.exchanges[-1].request
    assert all_were_answered(agent)


def test_a_call_that_is_cut_off(agent):
    agent.run("Read it.", Turn(agent.read("a" * 200), limit=60))
    assert any(b'"max_tokens"' in each.reply or b"response.incomplete" in each.reply for each in agent.model.exchanges)
    assert "Done." in agent.run("Go on.")
    assert all_were_answered(agent)


def test_a_full_context(agent):
    """A digit is a token here, far more than the agents reckon with. So it overflows before they have compacted."""
    for number in range(4):
        (agent.work / f"{number}.txt").write_text(f"{number:099}\n" * 90)
    assert "Done." in agent.run("Read them.", *(agent.read(f"{number}.txt") for number in range(4)))
    assert any(b"context_length_exceeded" in each.reply for each in agent.model.exchanges)
    assert "Done." in agent.run("Go on.")
