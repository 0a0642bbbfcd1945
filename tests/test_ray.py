"""Runs the tests that need a Ray cluster, in namespaces where Ray can reach nothing and outlive nothing."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import loopback_cluster
import pytest

HERE = Path(__file__).parent
APART = ["unshare", *(["-r"] if os.getuid() else []), "-n", "--pid", "--fork", "--kill-child", "--mount-proc"]
WITH_LOOPBACK = [*APART, "sh", "-c", 'ip link set lo up && "$@"', "sh"]


def run_apart(*arguments):
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, for the sake of Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # the head then skips its probe for a cloud
        switches = dict.fromkeys(("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"), "0")
        switches["RAY_agent_register_timeout_ms"] = "300000"  # a node ends if its agents are slow to start
        result = subprocess.run(
            [*WITH_LOOPBACK, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments],
            env={**os.environ, **switches, "HOME": home, "RAY_TMPDIR": home, loopback_cluster.VARIABLE: "1"},
            timeout=1200,
        )
        if result.returncode:  # a driver whose node dies exits with no word of the cause
            for log in sorted(Path(home).glob("ray/session_latest/logs/raylet*")):
                print(log.name, *log.read_text(errors="replace").splitlines()[-20:], sep="\n")
        return result


def test_on_a_cluster_of_two_worker_nodes(tmp_path):
    pytest.importorskip("ray")
    if subprocess.run(["sh", "-c", '"$@"', "sh", *WITH_LOOPBACK, "true"]).returncode:
        pytest.skip("needs unshare, ip and the right to make namespaces")
    files = HERE / "test_executors.py", HERE / "on_a_cluster.py"
    assert run_apart(f"--basetemp={tmp_path}/inner", "--durations=8", *files).returncode == 0


if __name__ == "__main__":
    sys.exit(run_apart(*sys.argv[1:]).returncode)
