"""The command line on a real cluster. test_ray.py runs this file."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing

import pytest
from loopback_cluster import PATIENCE_S, add_node, cluster, evaluating, remove_node
from quick_race import WITHOUT_INDUCTOR

from autokernel.core.events import Evaluated, Generated, Profiled
from autokernel.patch.diff import make_patch
from autokernel.pipeline.session import read_session
from autokernel.store.folder import SessionFolder
from autokernel.store.log import Log

CANDIDATES = 3
MODEL = """\
import torch
from layers import Model


def get_inputs():
    return [torch.randn(8, 32)]
"""
LAYERS = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(32))

    def forward(self, x):
        return (x * self.gain + 1).relu().softmax(-1)
"""


@pytest.fixture
def driver(tmp_path):
    """Starts the command where the model's folder, as the nodes see it, is empty."""
    real, seen = tmp_path / "real", tmp_path / "seen"
    real.mkdir()
    seen.mkdir()
    (real / "model.py").write_text(MODEL + WITHOUT_INDUCTOR)
    (real / "layers.py").write_text(LAYERS)
    script = 'mount --bind real seen && cd seen && exec "$@"'

    def start(*arguments, **variables):
        return subprocess.Popen(
            ["unshare", "-m", "sh", "-c", script, "sh", sys.executable, "-m", "autokernel", *arguments],
            cwd=tmp_path,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    yield start
    assert not list(seen.iterdir())


def finish(process, code=0):
    output, errors = process.communicate(timeout=3 * PATIENCE_S)
    assert process.returncode == code and "Traceback" not in errors, errors
    return output, errors


def read_until(process, start):
    seen = []
    while not (seen and seen[-1].startswith(start)):
        seen.append(process.stderr.readline())
        assert seen[-1], "".join(seen)


def events(tmp_path, kind):
    with closing(Log(SessionFolder.find(tmp_path / "real/session").log_path)) as log:
        return [event for event in log.events() if isinstance(event, kind)]


def test_an_address_where_nothing_listens_is_named(driver):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert (
            f"Cannot reach Ray at {address}" in finish(driver("optimize", "model.py", "--ray", address), 2)[1]
        )


def test_a_node_with_another_torch_is_named(driver, tmp_path):
    (record := tmp_path / "old/torch-1.13.0+cpu.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: torch\nVersion: 1.13.0+cpu\n")
    node = add_node(PYTHONPATH=os.pathsep.join([str(tmp_path / "old"), os.environ.get("PYTHONPATH", "")]))
    try:
        _, errors = finish(driver("optimize", "model.py", "--ray", cluster().address), 2)
    finally:
        remove_node(node)
    assert "has torch version 1.13.0" in errors


def test_a_session_outlives_a_node_and_its_driver(driver, tmp_path):
    on_ray = "--ray", cluster().address
    process = driver("optimize", "model.py", "--session", "session", "--candidates", str(CANDIDATES), *on_ray)
    read_until(process, "Searching")
    remove_node(evaluating()[0])
    read_until(process, "[1]")
    process.kill()
    finish(process, -signal.SIGKILL)
    assert 1 <= len(events(tmp_path, Evaluated)) < CANDIDATES

    # With no worker left, it says what it waits for.
    for node in list(cluster().worker_nodes):
        remove_node(node)
    _, errors = finish(driver("resume", "session", *on_ray, AUTOKERNEL_RAY_WAIT_SECONDS="1"), 2)
    assert "Waiting for a Ray worker with a CPU" in errors and "autokernel resume" in errors

    add_node()
    status = json.loads(finish(driver("resume", "session", "--json", *on_ray))[0])
    evaluated, (profiled,) = events(tmp_path, Evaluated), events(tmp_path, Profiled)
    assert sorted(e.number for e in evaluated) == sorted(e.number for e in events(tmp_path, Generated))
    assert len(evaluated) == status["spent"]["candidates"] == CANDIDATES
    assert all(
        e.evaluation.accepted and e.evaluation.hardware == profiled.profile.hardware for e in evaluated
    )
    assert set(profiled.profile.identity.sources) == {"model.py", "layers.py"}

    # The same hardware without Ray keeps the result.
    assert "has finished" in finish(driver("resume", "session", OMP_NUM_THREADS="1"))[1]
    won = status["result"]["interval"][0] > 1
    finish(driver("export", "session", "--patch", "fast.patch"), 0 if won else 1)
    if not won:  # the race's figures depend on the machine, and its files do not
        with read_session(tmp_path / "real/session") as session:
            patch = make_patch(tmp_path / "real/model.py", session.load_files(session.result.files))
        (tmp_path / "real/fast.patch").write_bytes(patch)
    subprocess.run(["git", "apply", "fast.patch"], cwd=tmp_path / "real", check=True)
    assert (
        json.loads(finish(driver("verify", "model.py", "--json", OMP_NUM_THREADS="1"))[0])["verdict"]
        == "accept"
    )
