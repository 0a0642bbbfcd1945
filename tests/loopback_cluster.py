"""A real Ray cluster that can reach nothing: it starts only where the loopback interface is the only one."""

import contextlib
import functools
import os
import socket
import time
from unittest import mock

import psutil

VARIABLE = "AUTOKERNEL_TEST_CLUSTER"
WANTED = VARIABLE in os.environ
PATIENCE_S = 300
_SMALL = {"object_store_memory": 10**8}


@functools.cache
def cluster():
    """A head that offers nothing, and two worker nodes. It ends with the tests' process namespace."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray starts only where it can reach nothing"
    assert os.path.isfile(os.path.expanduser("~/ray_bootstrap_config.yaml")), "or Ray would probe for a cloud"
    from ray.cluster_utils import Cluster

    paths = [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]  # the nodes import executor_jobs
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    started = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **_SMALL})
    for _ in range(2):
        started.add_node(num_cpus=1, **_SMALL)
    return started


def add_node(num_cpus=1, **variables):
    started = cluster()
    with mock.patch.dict(os.environ, variables):
        return started.add_node(num_cpus=num_cpus, **_SMALL)


def remove_node(node):
    cluster().remove_node(node, allow_graceful=False)


def until(found):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := found()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def evaluating():
    """A node and its Ray worker process, once one has started a harness for an evaluation."""

    def look():
        for node in cluster().worker_nodes:
            for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children():
                with contextlib.suppress(psutil.Error):
                    if "autokernel.evaluate" in "".join(process.cmdline()) and process.children():
                        return node, process

    return until(look)
