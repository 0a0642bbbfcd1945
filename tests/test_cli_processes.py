"""The command line as real processes, on a real model. Every run is stopped before its final race."""

import contextlib
import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
import world

AUTOKERNEL = [sys.executable, "-m", "autokernel"]
PATIENCE_S = 600
MODEL = """\
import torch

print("a print at import")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(32))

    def forward(self, x):
        return (x * self.gain + 1).relu().softmax(-1)


def get_inputs():
    return [torch.randn(8, 32)]
"""


def run(*arguments):
    return subprocess.run([*AUTOKERNEL, *arguments], capture_output=True, text=True, timeout=PATIENCE_S)


def status(session):
    return json.loads(run("status", session, "--json").stdout)


@contextlib.contextmanager
def running_until(line, *arguments):
    with subprocess.Popen([*AUTOKERNEL, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            seen = []
            while not (seen and seen[-1].startswith(line)):
                seen.append(process.stderr.readline())
                assert seen[-1], "".join(seen)
            process.send_signal(signal.SIGSTOP)  # so that the run cannot outpace the test
            yield process
        finally:
            process.kill()


def stop(process, number):
    """Returns the exit code once the process and all that it started are gone."""
    workers = psutil.Process(process.pid).children(recursive=True)
    assert workers
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    code, deadline = process.wait(PATIENCE_S), time.monotonic() + PATIENCE_S
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, worker.cmdline()
                time.sleep(0.05)
    return code


def test_a_killed_run_keeps_its_candidates_and_leaves_no_worker(tmp_path):
    model, session = tmp_path / "mon modèle.py", tmp_path / "session"
    model.write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    with running_until("[1]", "optimize", model, "--session", session, "--candidates", "50") as process:
        second = run("resume", session)
        assert second.returncode == 2 and "Another autokernel process" in second.stderr
        assert stop(process, signal.SIGKILL) == -signal.SIGKILL
    killed = status(session)
    assert killed["state"] == "stopped" and killed["spent"]["minutes"] > 0
    finished = killed["spent"]["candidates"]
    assert sum(hotspot["correct"] for hotspot in killed["hotspots"]) == finished >= 1

    with running_until(f"[{finished + 1}]", "resume", session) as process:
        assert stop(process, signal.SIGTERM) == 130
        assert "Traceback" not in process.stderr.read()
    assert status(session)["spent"]["candidates"] > finished


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def broken(:\n", "syntax error"),
        ("import no_such_package\n", "no_such_package"),
        (MODEL.replace("get_inputs", "inputs"), "get_inputs"),
    ],
)
def test_a_bad_model_file_is_named(tmp_path, source, cause):
    (tmp_path / "model.py").write_text(source)
    # In this process, so that the cases share their workers' import of torch.
    done = world.run("optimize", tmp_path / "model.py", "--json", code=2)
    assert done.stdout == ""
    assert cause in done.stderr and "Traceback" not in done.stderr
