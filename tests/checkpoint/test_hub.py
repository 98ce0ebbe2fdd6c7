"""Hub ids, through the real program and a mock hub. huggingface_hub is the reference for the cache's layout."""

import contextlib
import fcntl
import http.client
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys

import pytest

from harness import DEVICE, MODEL, PATIENCE, ROOT, SMALL, WINNOW, environment, wait_until, winnow
from mock_hub import ID, Fault, MockHub, etag

FILES = {path.name: path.read_bytes() for path in (ROOT / MODEL).iterdir()}
FIRST, SECOND = sorted(name for name in FILES if name.endswith(".safetensors"))
INDEX = "model.safetensors.index.json"
UNNEEDED = {"README.md": b"Read me", "pytorch_model.bin": b"Pickles", "model.safetensors": b"Not in the index"}
ANSWER = "I should say\n"
GENERATE = ("generate", "--prompt", "Hello", "--temperature", "0", "--max-tokens", "3", *DEVICE, *SMALL)
TOKEN = "hf_made_up_for_this_test"


class User:
    """Someone with an empty cache, whose hub is the mock."""

    def __init__(self, folder, hub):
        self.folder, self.hub = folder, hub
        self.cache = folder / "home/hub"
        self.repository = self.cache / "models--acme--tiny"
        self.variables = {"HF_HOME": str(folder / "home"), "HF_ENDPOINT": hub.url + "/", "HF_HUB_OFFLINE": "0"}
        self.processes = []

    def answers(self, *arguments, model=ID, **variables):
        result = winnow(*GENERATE, model, *arguments, **self.variables | variables)
        assert (result.returncode, result.stdout) == (0, ANSWER), result.stderr
        return result.stderr

    def fails(self, *arguments, model=ID, **variables):
        result = winnow(*GENERATE, model, *arguments, **self.variables | variables)
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        return result.stderr

    def start(self, command=GENERATE):
        """Returns the process, and the file that gets its log."""
        log = self.folder / f"{len(self.processes)}.log"
        with log.open("wb") as file:
            options = dict(env=environment(**self.variables), stdout=subprocess.PIPE, stderr=file, text=True)
            self.processes.append(subprocess.Popen([WINNOW, *command, ID], **options))
        return self.processes[-1], log

    def python(self, code, **variables):
        variables = environment(**self.variables | variables, HF_HUB_DISABLE_TELEMETRY="1")
        command = [sys.executable, "-c", f"from huggingface_hub import *; {code}"]
        return subprocess.run(command, env=variables, stdout=subprocess.PIPE, timeout=PATIENCE, check=True).stdout

    def blob(self, name, suffix=""):
        return self.repository / "blobs" / (etag(name, FILES[name]) + suffix)

    def partial_size(self, name):
        with contextlib.suppress(FileNotFoundError):
            return self.blob(name, ".incomplete").stat().st_size


@pytest.fixture
def hub():
    with contextlib.closing(MockHub()) as hub:
        hub.publish(FILES | UNNEEDED)
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    user = User(tmp_path, hub)
    yield user
    for process in user.processes:
        process.kill()
        process.communicate()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def edited(name, **changes):
    return {name: json.dumps(json.loads(FILES[name]) | changes).encode()}


def layout(repository):
    paths = [path for part in ("blobs", "snapshots", "refs") for path in (repository / part).rglob("*")]
    return {
        str(path.relative_to(repository)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in paths
        if not path.is_dir()
    }


def test_only_what_is_needed_is_downloaded_and_only_once(hub, user, serve):
    assert "Downloading 2 files of acme/tiny (17." in user.answers()
    assert hub.downloaded() == sorted(FILES)

    hub.requests.clear()
    server = serve(ID, **user.variables)
    assert [(model.id, model.root) for model in server.client.models.list()] == [(ID, ID)]
    assert hub.downloaded() == sorted(FILES)
    assert len(hub.requests) == 2, "one question, and its redirect"


def test_each_client_reuses_what_the_other_downloaded(hub, user, tmp_path):
    theirs = tmp_path / "theirs"
    user.python(f"snapshot_download({ID!r}, allow_patterns={list(FILES)})", HF_HUB_CACHE=str(theirs))
    user.answers()
    assert layout(user.repository) == layout(theirs / user.repository.name)

    hub.downloads.clear()
    user.answers(HF_HUB_CACHE=str(theirs), HF_HUB_OFFLINE="1")
    user.answers("--download-dir", theirs, HF_HUB_CACHE=str(tmp_path / "unused"))
    assert not (tmp_path / "unused").exists()
    printed = user.python(
        f"print(snapshot_download({ID!r}, local_files_only=True));"
        f"snapshot_download({ID!r}, allow_patterns={list(FILES)});"
        f"print(try_to_load_from_cache({ID!r}, 'hf_quant_config.json') is _CACHED_NO_EXIST);"
        "scan = scan_cache_dir(); print(scan.warnings, [(each.repo_id, each.nb_files) for each in scan.repos])"
    )
    snapshot = user.repository / "snapshots" / hub.refs["main"]
    assert printed.decode().splitlines() == [str(snapshot), "True", f"[] [('{ID}', {len(FILES)})]"]
    assert hub.downloads == []


def test_dummy_weights_and_a_tokenizer_fetch_only_their_files(hub, user):
    step = ("bench", "step", ID, "--load-format", "dummy", "--layers", "0:1", "--context", "64", *DEVICE)
    assert "not a range" in winnow(*step, "--layers", "1:0", **user.variables).stderr
    assert hub.downloaded() == ["config.json", "generation_config.json"]

    hub.downloads.clear()
    hub.publish(FILES, "v2")
    user.answers("--tokenizer", ID, "--tokenizer-revision", "v2", model=MODEL)
    assert hub.downloaded() == ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]
    assert (user.repository / "refs/v2").read_text() == hub.refs["v2"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (edited("config.json", model_type="gpt2"), "model_type"),
        (edited("config.json", kv_lora_rank=256), "kv_lora_rank"),
        (edited("tokenizer.json", model={"type": "Unigram"}), "tokenizer.json"),
        (edited(INDEX, weight_map={"a": FIRST, "b": "../../../../escaped"}), "inside the model's folder"),
        (edited(INDEX, weight_map={"a": FIRST, "b": "absent.safetensors"}), "no absent.safetensors"),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights(hub, user, change, named):
    hub.publish(FILES | change)
    assert named in user.fails()
    assert not {FIRST, SECOND} & set(hub.downloaded())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--max-model-len", "4096", "--num-gpu-blocks-override", "1"), "does not fit"),
        (("--max-model-len", "1M"), "--max-model-len is"),
        (("-tp", "3", "--device-ids", "0,0,0"), "can run as -pp 3"),
        (("--chat-template", "{% if %}"), "template"),
        (("--override-generation-config", '{"a":1}'), "--override-generation-config"),
    ],
)
def test_flags_and_fit_are_checked_before_the_weights(hub, user, flags, named):
    assert named in user.fails(*flags)
    assert not {FIRST, SECOND} & set(hub.downloaded())


def test_a_host_of_a_cluster_does_not_judge_the_others_memory(hub, user):
    flags = "serve -pp 2 --nnodes 2 --max-model-len 4096 --num-gpu-blocks-override 1 --device cpu"
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        flags += f" --master-port {reserved.getsockname()[1]}"
        hosts = [user.start(f"{flags} {own}".split()) for own in ("--port 0", "--node-rank 1 --headless")]
        assert [process.wait(PATIENCE) for process, _ in hosts] == [1, 1]
    assert any("only if the other hosts have more memory" in log.read_text() for _, log in hosts)
    assert {FIRST, SECOND} <= set(hub.downloaded())


def test_a_mirror_with_shards_in_a_subfolder(hub, user):
    hub.mirror = True
    moved = "deep/a b#?.safetensors"
    hub.publish(FILES | {moved: FILES[FIRST], INDEX: FILES[INDEX].replace(FIRST.encode(), moved.encode())})
    hub.claims[SECOND] = {"ETag": '"no-hash"'}
    hub.faults[SECOND] = [Fault(body=FILES[SECOND][:1000])]
    user.answers()
    assert hub.offsets(SECOND) == [0, 1000]
    assert not (user.repository / ".no_exist").exists(), "the hub may have files that the mirror lacks"


def test_a_model_without_an_index(hub, user):
    hub.publish({name: data for name, data in (FILES | UNNEEDED).items() if name != INDEX})
    assert "/model.safetensors" in user.fails()
    assert [name for name in hub.downloaded() if "safetensors" in name] == ["model.safetensors"]


def test_revisions_share_blobs_and_a_failed_update_keeps_the_old_one(hub, user):
    old = hub.refs["main"]
    user.answers()
    hub.downloads.clear()
    new = hub.publish(FILES | edited("config.json", note="new"), "refs/pr/1")
    assert new in user.answers("--revision", "refs/pr/1", "--tokenizer", ID)
    assert hub.downloaded() == ["config.json"]
    assert new in user.answers("--revision", "refs/pr/1", HF_HUB_OFFLINE="1")
    assert new in user.answers("--revision", new)
    assert not (user.repository / "refs" / new).exists()

    hub.publish(FILES | {SECOND: b"Retrained"})
    hub.faults[SECOND] = [Fault(status=403)]
    assert f"{SECOND}: the hub answered HTTP 403" in user.fails()
    assert old in user.answers(HF_HUB_OFFLINE="1")


def test_cuts_and_busy_servers_are_outlasted(hub, user):
    hub.faults[FIRST] = [Fault(cut=1000) for _ in range(9)] + [Fault(cut=500, ignore_range=True)]
    hub.faults[SECOND] = [Fault(status=503), Fault(cut=70), Fault(status=429, headers={"Retry-After": 1})]
    log = user.answers()
    assert hub.offsets(FIRST) == [*range(0, 9001, 1000), 9000]
    assert hub.offsets(SECOND) == [0, 0, 70, 70]
    assert "HTTP 429. Trying again in 1 s" in log
    assert f"of {(len(FILES[FIRST]) + len(FILES[SECOND])) / 2**20:.1f} MiB (" in log, "progress, after that second"


def test_a_busy_moment_at_first_contact_is_waited_out(hub, user):
    limited = Fault(status=429, headers={"RateLimit": '"api";r=9;t=200, "resolvers";r=0;t=1'})
    hub.outage = [limited, *[Fault(status=503)] * 3]
    hub.faults[FIRST] = [Fault(cut=1000)]
    assert "HTTP 429. Trying again in 2 s" in user.answers()
    assert hub.open_ranges == 0
    hub.outage = [Fault(status=503)] * 2
    assert "Using the cached" not in user.answers()
    hub.outage = [Fault(status=429, headers={"RateLimit": '"resolvers";r=0;t=290'})]
    assert "Using the cached" in user.answers()


def test_the_token_can_be_withheld(hub, user):
    user.answers(HF_TOKEN=TOKEN, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert {authorization for _, authorization in hub.requests} == {None}


def test_a_server_that_ignores_ranges(hub, user):
    hub.faults[FIRST] = [Fault(cut=1000), Fault(ignore_range=True)]
    user.answers()
    assert hub.offsets(FIRST) == [0, 1000]


def test_a_killed_download_is_not_complete_and_resumes(hub, user):
    hub.faults[FIRST] = [Fault(hold=100_000)]
    process, _ = user.start()
    wait_until(lambda: user.partial_size(FIRST) == 100_000 and list(user.repository.glob(f"snapshots/*/{SECOND}")))
    process.kill()
    process.wait()
    assert not user.blob(FIRST).exists()
    assert f"lacks its {FIRST}" in user.fails("--revision", hub.refs["main"], HF_HUB_OFFLINE="1")
    user.answers()
    assert (hub.offsets(FIRST), hub.offsets(SECOND)) == ([0, 100_000], [0])
    assert user.partial_size(FIRST) is None


def test_a_disk_that_fills_up_is_named_and_the_download_resumes(hub, user):
    """A limit on the size of files stands in for it."""
    hub.faults[FIRST] = [Fault(hold=100_000)]
    process, log = user.start()
    wait_until(lambda: user.partial_size(FIRST) == 100_000 and user.blob(SECOND).exists())
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
    hub.release.set()
    assert process.wait(PATIENCE) == 1
    assert f"{FIRST}: cannot write {user.blob(FIRST, '.incomplete')}: File too large" in log.read_text()
    assert not user.blob(FIRST).exists()
    user.answers()
    assert hub.offsets(FIRST) == [0, 200_000]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_server_that_is_not_ready(hub, user, number):
    hub.faults[FIRST] = [Fault(hold=100_000)]
    process, log = user.start(("serve", "--port", "0", *DEVICE, *SMALL))
    wait_until(lambda: user.partial_size(FIRST) == 100_000)
    process.send_signal(number)
    assert process.wait(PATIENCE) == 0
    assert "Stopped before the server was ready" in log.read_text()


def test_a_server_that_is_loading_says_so(hub, user):
    hub.faults[FIRST] = [Fault(hold=100_000)]
    _, log = user.start(("serve", "--port", "0", *DEVICE, *SMALL))
    wait_until(lambda: user.partial_size(FIRST) == 100_000)
    port = int(re.search(r"127.0.0.1:(\d+)/health answers 503", log.read_text())[1])

    def get(path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    for path in ("/health", "/v1/models"):
        status, body = get(path)
        assert (status, json.loads(body)["error"]["message"]) == (503, "The model is loading.")
    assert "\nwinnow:ready 0\n" in get("/metrics")[1]
    hub.release.set()
    wait_until(lambda: "Listening on" in log.read_text())
    assert get("/health") == (200, "")
    assert "\nwinnow:ready 1\n" in get("/metrics")[1]


def test_a_plan_downloads_no_weights(hub, user):
    result = winnow("plan", ID, "--gpus", "8GiB", **user.variables)
    assert result.returncode == 0, result.stderr
    assert hub.downloaded() == ["config.json", "generation_config.json"]


def test_a_tokenizer_without_its_template_is_not_complete(hub, user):
    hub.faults["chat_template.jinja"] = [Fault(status=403)]
    arguments = ("--tokenizer", ID, "--tokenizer-revision", hub.refs["main"])
    user.fails(*arguments, model=MODEL)
    assert "lacks its tokenizer.json" in user.fails(*arguments, model=MODEL, HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("name", [SECOND, "tokenizer.json"])
def test_corruption_is_caught(hub, user, name):
    corrupt = Fault(body=FILES[name][:-1] + bytes([FILES[name][-1] ^ 1]))
    hub.faults[name] = [corrupt, corrupt]
    assert f"{name}: its contents do not match" in user.fails()
    assert not user.blob(name).exists()

    user.blob(name, ".incomplete").write_bytes(b"Not how the file starts")
    user.answers()
    assert hub.offsets(name) == [0, 0, 23, 0]
    assert user.blob(name).read_bytes() == FILES[name]


@pytest.mark.parametrize(
    ("faults", "named"),
    [
        ([Fault(body=FILES[SECOND] + b"more")], "longer than"),
        ([Fault(cut=10), Fault(headers={"Content-Range": "bytes 5-9/10"})], "another range"),
    ],
)
def test_a_wrong_reply_stops_every_download(hub, user, faults, named):
    hub.faults.update({FIRST: [Fault(hold=10)], SECOND: list(faults)})
    assert named in user.fails(HF_HUB_DOWNLOAD_TIMEOUT=str(2 * PATIENCE))
    assert not user.blob(SECOND).exists()


@pytest.mark.parametrize(
    ("name", "claim", "named"),
    [
        (SECOND, {"X-Linked-Size": 2**60}, "--download-dir"),
        (SECOND, {"X-Linked-Etag": '"../../../escaped"'}, "valid commit, ETag"),
        ("config.json", {"X-Repo-Commit": "../../../escaped"}, "valid commit, ETag"),
    ],
)
def test_a_files_description_is_checked_first(hub, user, name, claim, named):
    hub.claims[name] = claim
    assert named in user.fails()
    assert not {FIRST, SECOND} & set(hub.downloaded())
    assert not list(user.folder.rglob("escaped*"))


def test_two_processes_download_each_file_once(hub, user):
    hub.faults[FIRST] = [Fault(hold=1000)]
    first, _ = user.start()
    wait_until(lambda: user.partial_size(FIRST) == 1000)
    lock = user.cache / ".locks" / user.repository.name / user.blob(FIRST, ".lock").name
    with lock.open() as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # As huggingface_hub would.
    second, log = user.start()
    wait_until(lambda: f"another process that is downloading {FIRST}" in log.read_text() or second.poll() is not None)
    hub.release.set()
    assert [process.communicate(timeout=PATIENCE)[0] for process in (first, second)] == [ANSWER, ANSWER]
    assert hub.downloaded() == sorted(FILES)


def test_the_cache_serves_when_the_hub_does_not(hub, user, closed_port):
    assert "HF_HUB_OFFLINE is set" in user.fails(HF_HUB_OFFLINE="true")
    assert hub.requests == []
    assert closed_port in user.fails(HF_ENDPOINT=closed_port)
    user.answers()
    assert "could not be checked for updates" in user.answers(HF_ENDPOINT=closed_port)

    user.blob(SECOND).unlink()
    assert f"lacks its {SECOND}" in user.fails(HF_HUB_OFFLINE="1")
    user.answers()


def test_the_token_goes_to_the_hub_alone(hub, user, tmp_path):
    hub.token = TOKEN
    assert "If it is private, give a token" in user.fails()
    hub.gated = True
    assert "it is gated" in user.fails()

    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(TOKEN + "\n")
    log = user.fails(HF_TOKEN="hf_expired")
    assert "check that your token is valid" in log
    assert "hf_expired" not in log

    hub.requests.clear()
    hub.faults[FIRST] = [Fault(cut=10)]
    assert TOKEN not in user.answers(model="acme/former-name")
    assert set(hub.requests) == {("hub", f"Bearer {TOKEN}"), ("storage", None)}


def test_the_default_cache_is_in_the_home_folder(user, tmp_path):
    for variables, cache in [
        ({"HF_HOME": "", "XDG_CACHE_HOME": ""}, ".cache/huggingface/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": str(tmp_path / "xdg")}, "xdg/huggingface/hub"),
        ({"HF_HOME": "~/hf"}, "hf/hub"),
    ]:
        assert f"cache {tmp_path / cache} " in user.fails(HOME=str(tmp_path), HF_HUB_OFFLINE="1", **variables)


@pytest.mark.parametrize(
    ("model", "arguments", "named", "asks"),
    [
        ("models/tiny-glm", [], "'models/tiny-glm' is not a local folder", True),
        (ID, ["--revision", "v9"], "no revision 'v9'", True),
        (ID, ["--revision", "../../escaped"], "not a branch", False),
        ("./models/tiny-glm", [], "neither a folder (No such file or directory) nor a hub id", False),
        ("a/b/c", [], "neither a folder", False),
        (MODEL + "/config.json", [], "is a file", False),
    ],
)
def test_a_wrong_name_is_explained_and_leaves_nothing(hub, user, model, arguments, named, asks):
    assert named in user.fails(*arguments, model=model)
    assert bool(hub.requests) == asks
    assert not user.cache.exists()
