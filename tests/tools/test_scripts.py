"""./run and ./test, on a copy whose PATH holds only shell utilities and fakes that record their calls."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
UTILITIES = "bash cmp cp dirname env flock grep mkdir nproc realpath sort"
FAKES = {
    "c++": "",
    "pkg-config": "",
    "ctest": "",
    "apt-get": "echo apt output",
    "sudo": 'exec "$@"',
    "id": "echo 0",
    "cmake": """
        echo cmake output
        for option; do [[ $option != -D* ]] || settings+=("${option#-D}"); done
        printf '%s\\n' "${settings[@]/=/:STRING=}" > "$4/CMakeCache.txt"
        : > "$4/build.ninja"
    """,
    "ninja": """
        [[ ! -f $2/winnow ]] || { echo "ninja: no work to do."; exit; }
        [[ $3 == -n ]] || { echo ninja output; cp "$PATH/program" "$2/winnow"; }
    """,
    "program": 'echo "$PWD"; printf "%s\\n" "$@"',
    "python3": '[[ $2 != venv ]] || { mkdir -p "$3/bin"; cp "$PATH/pip" "$PATH/python" "$3/bin"; }',
    "pip": "",
    "python": "",
}
NVCC = "echo 'Cuda compilation tools, release 12.4'; printf 'sm_%s\\n' 75 80 86 90"


class Machine:
    def __init__(self, folder):
        self.folder, self.bin, self.checkout = folder, folder / "bin", folder / "a checkout"
        for name in ("run", "test", "tools/setup.sh", "tests/requirements.txt"):
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, self.checkout / name)
        self.bin.mkdir()
        for name in UTILITIES.split():
            (self.bin / name).symlink_to(shutil.which(name))
        for name, body in FAKES.items():
            self.fake(name, body)

    def fake(self, name, body):
        (self.bin / name).write_text(f'#!/usr/bin/env bash\necho "{name} $*" >> "{self.folder}/calls"\n{body}\n')
        (self.bin / name).chmod(0o755)

    def start(self, script, *arguments):
        (self.folder / "calls").write_text("")
        environment = {"PATH": str(self.bin), "CUDA_HOME": str(self.folder)}
        environment["CMAKE_PREFIX_PATH"] = os.environ.get("CMAKE_PREFIX_PATH", "")  # Headers are the real ones.
        command = [self.checkout / script, *arguments]
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)

    def calls(self, name):
        return [line for line in (self.folder / "calls").read_text().splitlines() if line.startswith(name + " ")]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path.resolve())


def test_run_builds_once_and_keeps_the_directory_and_the_output(machine):
    first = machine.start("run", "generate", "a model")
    assert (first.returncode, first.stdout) == (0, f"{machine.folder}\ngenerate\na model\n")
    assert "CPU engine alone: nvidia-smi finds no GPU" in first.stderr
    assert "-DWINNOW_TESTS=OFF" in machine.calls("cmake")[0]
    second = machine.start("run", "generate", "a model")
    assert (second.stdout, second.stderr, machine.calls("cmake")) == (first.stdout, "", [])


def test_run_alone_serves_the_bundled_model(machine):
    folder, *arguments = machine.start("run").stdout.splitlines()
    assert folder == str(machine.checkout)
    assert arguments[:2] == ["serve", "models/tiny-glm-dsa"]
    assert arguments[-2:] == ["--speculative-config", '{"method":"mtp","num_speculative_tokens":3}']


@pytest.mark.parametrize("tool", ["cmake", "ninja"])
def test_a_failed_build_runs_nothing(machine, tool):
    machine.start("run")
    (machine.checkout / "build/build.ninja").unlink()
    machine.fake(tool, "exit 1")
    result = machine.start("run")
    assert (result.returncode, result.stdout) == (1, "")


@pytest.mark.parametrize(
    ("gpus", "nvcc", "expected"),
    [
        ("9.0 9.0", NVCC, "-DWINNOW_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=90a\n"),
        ("8.6 7.5 8.0", NVCC, "-DWINNOW_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=80;86\n"),
        ("7.5", NVCC, "alone: the GPU has compute capability 7.5"),
        ("9.0", None, "alone: there is a GPU, but no nvcc"),
        ("12.0", NVCC, "too old for this GPU (sm_120)"),
        ("8.0", "echo release 11.8", "older than CUDA 12"),
        ("No devices were found", NVCC, "alone: nvidia-smi finds no GPU"),
    ],
)
def test_builds_for_the_gpus_or_says_why_not(machine, gpus, nvcc, expected):
    machine.fake("nvidia-smi", f"printf '%s\\n' {gpus}")
    if nvcc:
        machine.fake("nvcc", nvcc)
    said = machine.start("run").stderr
    assert expected in machine.calls("cmake")[0] + "\n" + said
    assert ("-DWINNOW_CUDA=OFF" in machine.calls("cmake")[0]) == ("CPU engine alone" in said)
    machine.start("run")
    assert machine.calls("cmake") == []


@pytest.mark.parametrize(("gpus", "loads", "said"), [("8.0 8.0", 1, True), ("8.0", 1, False), ("8.0 8.0", 0, False)])
def test_recommends_nccl_where_several_gpus_lack_it(machine, gpus, loads, said):
    machine.fake("nvidia-smi", f"printf '%s\\n' {gpus}")
    machine.fake("nvcc", NVCC)
    machine.fake("python3", f"[[ $2 != *libnccl* ]] || exit {loads}")
    assert ("install libnccl2" in machine.start("run").stderr) == said


def installs_with_apt():
    release = platform.freedesktop_os_release()
    return (release["ID"], release.get("VERSION_ID")) in [("debian", "12"), ("ubuntu", "24.04")]


@pytest.mark.skipif(not installs_with_apt(), reason="only Debian 12 and Ubuntu 24.04 install packages")
@pytest.mark.parametrize("user", [0, 1000])
def test_installs_only_what_is_missing(machine, user):
    (machine.bin / "pkg-config").unlink()
    machine.fake("id", f"echo {user}")
    assert machine.start("run", "x").stdout == f"{machine.folder}\nx\n"
    assert machine.calls("apt-get")[-1].endswith("--no-remove pkg-config")
    assert bool(machine.calls("sudo")) == (user != 0)


def test_one_message_lists_what_cannot_be_installed(machine):
    for name in ("sudo", "ninja", "pkg-config"):
        (machine.bin / name).unlink()
    machine.fake("id", "echo 1000")
    result = machine.start("run")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.endswith(" ninja-build pkg-config\n")


@pytest.mark.parametrize("failing", [None, "ctest", "python"])
def test_test_runs_both_suites_and_fails_with_either(machine, failing):
    if failing:
        machine.fake(failing, "exit 8")
    machine.start("run")
    assert machine.start("test").returncode == bool(failing)
    assert "-DWINNOW_TESTS=ON" in machine.calls("cmake")[0]
    assert all(len(machine.calls(name)) == 1 for name in ("pip", "ctest", "python"))
    machine.start("test")
    assert machine.calls("pip") == machine.calls("cmake") == []


@pytest.mark.parametrize(("folder", "needs"), [("src", "build_needs"), ("tests", "build_needs test_needs")])
def test_every_library_that_the_code_includes_is_installed(folder, needs):
    """A machine that has a library already would not notice that it is missing from the list."""
    script = "source tools/setup.sh; " + "".join(f'echo "${{{name}[@]}}"; ' for name in needs.split())
    listed = set(re.findall(r"=(\w+)", subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True)))
    sources = [path.read_text(encoding="utf-8") for kind in ("*.h", "*.cc") for path in (ROOT / folder).rglob(kind)]
    included = set(re.findall(r"#include <(\w+)[/.]", "".join(sources)))
    from_system = {
        "arpa",
        "cxxabi",
        "dlfcn",
        "fcntl",
        "iconv",
        "malloc",
        "math",
        "netdb",
        "poll",
        "pthread",
        "pwd",
        "sched",
        "spawn",
        "sys",
        "termios",
        "unistd",
    }
    listed |= {"xgrammar", "grammar_impl", "compiled_grammar_impl"}  # CMake fetches XGrammar, with its private headers.
    assert {
        name for name in included - listed - from_system if not name.startswith(("cuda", "cutlass", "cute", "nccl"))
    } == set()
