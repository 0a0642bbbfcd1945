import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Evaluation, Evidence
from autokernel.sandbox.codec import CodecError, decode
from autokernel.sandbox.command import run_contained
from autokernel.sandbox.folder import build_cache, inductor_cache, lock_folder
from autokernel.sandbox.keeper import PROCESS_LIMIT
from autokernel.sandbox.level import VARIABLE, Containment, containment
from autokernel.sandbox.worker import Worker, WorkerDiedError, WorkerError

KEY = "made-up-value-for-this-test"


@pytest.fixture(autouse=True)
def importable_guests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


@pytest.fixture(params=["bubblewrap", "process"])
def level(request, monkeypatch):
    if request.param == "bubblewrap" and containment().obstacle:
        pytest.skip(containment().obstacle)
    monkeypatch.setenv(VARIABLE, request.param)


walled = pytest.mark.parametrize("level", ["bubblewrap"], indirect=True)


def guest(**options):
    return Worker("sandbox_guests:Guest", contained=True, **options)


def ask(worker, method, *args):
    return worker.call(method, *args, timeout_s=120)


def sleepers(seconds):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", seconds]]


def test_tensors_keep_their_layout_and_records_their_type():
    base = torch.arange(48.0).reshape(6, 8)
    tensors = [base[1:, ::2].T, base[0].expand(3, 8), base.bfloat16(), base[:0], base[2, 3], base > 7]
    data = {
        1: (float("inf"), 2j, b"\xff", Path("é"), {"a"}, torch.int8, base.shape, Containment("process")),
        "record": Evaluation(stage=None, reason="", evidence=Evidence(backend="cpp", launches=2)),
    }
    with guest() as worker:
        returned, same = ask(worker, "echo", (tensors, data))
    assert same == data and type(same[1][-1]) is Containment
    for before, after in zip(tensors, returned, strict=True):
        torch.testing.assert_close(after, before, rtol=0, atol=0, check_stride=True)
        assert after.storage_offset() == before.storage_offset()
    assert returned[0].untyped_storage().data_ptr() == returned[1].untyped_storage().data_ptr()


@pytest.mark.parametrize(
    "node",
    [
        ["object", "subprocess", "Popen", ["dict", ["args", "true"]]],
        ["object", "autokernel.sandbox.worker", "Worker", ["dict", ["target", "a:b"]]],
        ["object", "autokernel.core.evaluation", "Evidence", ["dict", ["backend", "made up"]]],
        ["tensor", 0, "torch.float32", "cpu", [[5], [1], 0], False, False],
        ["dtype", "torch.load"],
        {"a": 1},
    ],
)
def test_only_valid_data_is_decoded(node):
    with pytest.raises(CodecError):
        decode(json.dumps(node).encode(), [torch.UntypedStorage(16)], trusted=False)


def test_a_reply_is_never_unpickled(tmp_path):
    with guest() as worker, pytest.raises(WorkerDiedError, match="neither plain data"):
        ask(worker, "answer_with_code", tmp_path / "opened")
    assert not (tmp_path / "opened").exists()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (["crash"], r"crashed \(Segmentation fault\); its last output: last words"),
        (["hog_in_a_child"], "GiB of memory"),
        (["start_many", PROCESS_LIMIT + 20], "processes"),
        (["shout"], "printed more than"),
        (["announce", 1 << 40, 0], "too many values"),
        (["announce", 2, 1 << 40], "answered with more than"),
    ],
)
def test_misbehaviour_costs_one_worker(level, call, cause):
    with guest(memory_limit_bytes=500 << 20) as worker:
        assert ask(worker, "mark") == 1  # no worker sees what an earlier one did
        with pytest.raises(WorkerDiedError, match=cause):
            ask(worker, *call)
        assert not worker.alive and not worker.folder.exists()


@pytest.mark.parametrize("call", [["hang"], ["announce", 2, 2]])
def test_a_hang_ends_even_halfway_through_a_reply(call):
    with guest() as worker, pytest.raises(WorkerDiedError, match="did not finish"):
        ask(worker, "mark")
        worker.call(*call, timeout_s=0.3)


def test_a_contained_setup_error_can_be_held_against_the_candidate():
    for contained in (False, True):
        with Worker("sandbox_guests:Guest", contained=contained) as worker:
            with pytest.raises(SetupError, match="no such luck") as caught:
                ask(worker, "refuse")
            assert isinstance(caught.value, WorkerError) == contained and worker.alive


def test_nothing_outlives_an_owner_that_is_killed(level):
    seconds = f"600.{random.SystemRandom().randrange(10**9)}"
    script = (
        "from autokernel.sandbox.worker import Worker\n"
        "worker = Worker('sandbox_guests:Guest', contained=True)\n"
        f"worker.call('leave_behind', '{seconds}', timeout_s=60)\n"
        "print(worker.folder, flush=True)\n"
        "worker.call('hang', timeout_s=60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as owner:
        folder = Path(owner.stdout.readline().strip())
        assert any(sleepers(seconds) or time.sleep(0.1) for _ in range(100))
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.send_signal(signal.SIGKILL)
    assert any(not folder.exists() or time.sleep(0.1) for _ in range(300))
    assert len(family) > 3 and not sleepers(seconds)


def test_no_key_is_in_the_environment(level, monkeypatch):
    secrets = {"OPENAI_API_KEY": KEY, "MY_AUTH": KEY, "DATABASE": f"postgres://me:{KEY}@localhost/db"}
    for name, value in {**secrets, "MODEL_FOLDER": "here", "TOKENIZERS_PARALLELISM": "0"}.items():
        monkeypatch.setenv(name, value)
    with Worker("sandbox_guests:Guest") as trusted, guest() as worker:
        assert ask(trusted, "environment")["OPENAI_API_KEY"] == KEY
        seen = ask(worker, "environment")
    assert KEY not in str(seen) and {"MODEL_FOLDER", "TOKENIZERS_PARALLELISM"} <= seen.keys()


@walled
def test_key_files_and_other_processes_are_hidden(level, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    keys = [".ssh/id_ed25519", ".bashrc", ".cache/huggingface/token", "my project/.env"]
    needed = [".cache/huggingface/hub/weights", "my project/model.py"]
    for name in keys + needed:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(KEY)
    with guest(projects=[tmp_path / "my project"]) as worker:
        assert [ask(worker, "read", tmp_path / name) for name in needed] == [KEY, KEY]
        for name in keys:
            with pytest.raises(WorkerError):
                ask(worker, "read", tmp_path / name)
    holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"OPENAI_API_KEY": KEY})
    with holder, guest() as worker:
        assert KEY.encode() not in ask(worker, "visible_environments")


@walled
def test_there_is_no_network(level, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(tmp_path / "s"))
        local.listen()
        with Worker("sandbox_guests:Guest") as trusted, guest() as worker:
            for address in (server.getsockname(), local.getsockname()):
                ask(trusted, "connect", address)
                with pytest.raises(WorkerError, match=r"refused|denied"):
                    ask(worker, "connect", address)


@walled
def test_writes_stay_inside_and_caches_cannot_be_poisoned(level, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    library, compiled = build_cache(tmp_path) / "a.so", inductor_cache() / "graph"
    for file in (library, compiled):
        file.parent.mkdir(parents=True)
        file.write_text("trusted")
    with guest() as worker:
        linked = build_cache(worker.folder) / "a.so"
        assert ask(worker, "read", linked) == "trusted"
        for path in (linked, compiled, library.with_name("b.so"), tmp_path / "new"):
            with pytest.raises(WorkerError, match="Read-only"):
                ask(worker, "write", path)
        for path in (linked.with_name("b.so"), lock_folder() / "test.lock"):
            ask(worker, "write", path)
    with guest(keeps_caches=True) as first, guest(keeps_caches=True) as second:
        for path in (compiled, build_cache(first.folder) / "a.so"):
            ask(first, "write", path)
        assert (
            ask(second, "read", compiled)
            == ask(second, "read", build_cache(second.folder) / "a.so")
            != "trusted"
        )
    assert library.read_text() == compiled.read_text() == "trusted"


def test_a_tool_runs_contained(level, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    script = 'echo "[$OPENAI_API_KEY]"; touch "$0/report"; exit 3'
    done = run_contained(["sh", "-c", script, tmp_path], timeout_s=60, writable=[tmp_path])
    assert (done.returncode, done.stdout) == (3, "[]\n") and (tmp_path / "report").exists()


def test_without_bubblewrap_the_level_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv(VARIABLE, raising=False)
    assert containment() == ("process", "bubblewrap (bwrap) is not installed")
    monkeypatch.setenv(VARIABLE, "bubblewrap")
    with pytest.raises(SetupError, match="not installed"):
        guest()


@pytest.mark.gpu
def test_a_forked_and_contained_worker_reaches_the_gpu():
    tensor = torch.arange(12.0, device="cuda").reshape(3, 4).T
    with guest(preload=["torch._dynamo", "autokernel.harness.evaluate"]) as worker:
        torch.testing.assert_close(ask(worker, "echo", tensor), tensor, check_stride=True)


def test_a_worker_can_start_under_another_command(level):
    with guest(prefix=["env", "STARTED_UNDER=env"]) as worker:
        assert ask(worker, "environment")["STARTED_UNDER"] == "env"
