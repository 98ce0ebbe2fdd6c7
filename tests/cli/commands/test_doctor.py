"""`doctor`. The C++ tests give it faulty machines."""

import json

from harness import winnow


def test_the_report_is_the_same_as_text_and_as_json():
    result = winnow("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (0, True), result.stdout
    assert [check["name"] for check in report["checks"]][:2] == ["CPU", "driver"]
    assert all(bool(check["advice"]) == (check["status"] != "ok") for check in report["checks"])
    text = winnow("doctor").stdout
    assert all(f"{check['status']:9}{check['name']}: " in text for check in report["checks"])


def test_a_gpu_that_is_not_there_fails():
    result = winnow("doctor", "--device-ids", "99", "--json")
    failed = [check["name"] for check in json.loads(result.stdout)["checks"] if check["status"] == "failed"]
    assert (result.returncode, failed) == (1, ["GPU 99"])
