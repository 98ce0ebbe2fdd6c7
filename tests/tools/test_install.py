import subprocess

from harness import DEVICE, SMALL, WINNOW, environment


def test_an_installed_copy_runs_outside_the_checkout(tmp_path):
    prefix = tmp_path / "a prefix"
    subprocess.run(["cmake", "--install", WINNOW.parent, "--prefix", prefix], check=True, capture_output=True)
    command = ["bin/winnow", "generate", "share/winnow/models/tiny-glm-dsa", "--prompt", "Hello", "--temperature", "0"]
    answer = subprocess.check_output([*command, *DEVICE, *SMALL], cwd=prefix, env=environment(), text=True)
    assert answer.startswith("I should say what I am.")
