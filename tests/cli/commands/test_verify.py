"""`verify`."""

import json

from harness import DEVICE, MODEL, SMALL, THREE_DRAFTS, winnow


def verify(path, *arguments):
    return winnow("verify", MODEL, *DEVICE, *SMALL, "--max-tokens", "12", "--report", path, *arguments)


def test_a_pipeline_with_drafts_agrees_with_one_eager_rank(tmp_path):
    result = verify(tmp_path / "report", "-pp", "2", "--device-ids", "0,0", *THREE_DRAFTS, "--port", "1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(line in result.stdout for line in ("Agreement  8 of 8", "Speed-up", "accepted"))
    report = json.loads((tmp_path / "report").read_text())
    keys = ("pipeline_parallel_size", "num_speculative_tokens", "enforce_eager")
    assert [[report[setup][key] for key in keys] for setup in ("given", "plainest")] == [[2, 3, False], [1, 0, True]]
    assert report["agrees"]
    assert max(each["prompt_tokens"] for each in report["comparisons"]) > 128, "index_topk"
    assert {len(each["given"]["logprobs"]) for each in report["comparisons"]} == {12}


def test_a_changed_output_is_a_mismatch(tmp_path):
    config = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1}
    result = verify(tmp_path / "report", "--speculative-config", json.dumps(config))
    assert result.returncode == 1
    assert "Mismatch   from token" in result.stdout
    assert not json.loads((tmp_path / "report").read_text())["agrees"]


def test_prompts_pass_an_overridden_index_topk(tmp_path):
    result = verify(tmp_path / "report", "--hf-overrides", '{"index_topk": 256}')
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report").read_text())
    assert sum(each["prompt_tokens"] > 256 for each in report["comparisons"]) == 4


def test_a_failure_is_in_the_report(tmp_path):
    result = verify(tmp_path / "report", "--max-model-len", "100")
    assert result.returncode == 1
    assert "needs a --max-model-len of 236" in result.stderr
    assert "--max-model-len" in json.loads((tmp_path / "report").read_text())["error"]
    assert "missing/report: No such file" in verify(tmp_path / "missing" / "report").stderr
    assert "one host" in verify(tmp_path / "report", "--nnodes", "2").stderr
