"""The connection to a Ray cluster, and what its nodes are."""

import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ray

from autokernel.core.errors import MachineError, SetupError
from autokernel.core.profile import Hardware
from autokernel.core.progress import Progress
from autokernel.executor import node
from autokernel.sandbox.level import VARIABLE as CONTAINMENT

NODE_ID = "ray.io/node-id"
_KNOCK_S = 5
_CONNECT_S = 25


class Kind(NamedTuple):
    """Timings compare where this is equal."""

    hardware: Hardware
    cpus: int  # that each evaluation reserves


class Node(NamedTuple):
    id: str
    cpus: int
    gpus: int
    survey: node.Survey

    def kind(self, device: str) -> Kind | None:
        """A timing on the processor takes the whole node. Beside GPUs, one share of it is left for builds."""
        if device == "cpu":
            hardware, cpus = self.survey.processor, self.cpus
        elif self.gpus and len(set(self.survey.gpus)) == 1:
            hardware, cpus = self.survey.gpus[0], max(1, self.cpus // (self.gpus + 1))
        else:
            return None
        return Kind(hardware.model_copy(update={"threads": min(cpus, hardware.threads)}), cpus)

    def slots(self, device: str) -> int:
        return 1 if device == "cpu" else min(self.gpus, self.cpus)


def commonest_kind(nodes: Iterable[Node], device: str, preferred: Hardware | None) -> Kind | None:
    """The one with the most slots, unless one is `preferred`."""
    slots: Counter[Kind] = Counter()
    for found in nodes:
        if kind := found.kind(device):
            slots[kind] += found.slots(device)
    return max(slots, key=lambda kind: (kind.hardware == preferred, slots[kind], kind.cpus), default=None)


def connect(address: str) -> None:
    """Ray itself goes on trying for many minutes, so each way of failing has a short limit here."""
    hint = "Check `ray status` on the head, and give --ray its HOST:PORT, or ray://HOST:10001 from outside."
    if address != "auto":
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            if parts.scheme not in ("", "ray") or not parts.hostname or not parts.port:
                raise ValueError
            socket.create_connection((parts.hostname, parts.port), _KNOCK_S).close()
        except ValueError:
            raise SetupError(f"--ray {address} is not HOST:PORT, ray://HOST:PORT or auto.") from None
        except OSError as error:
            raise SetupError(f"Cannot reach Ray at {address}: {error}. {hint}") from error
    failures: list[object] = [f"no Ray cluster answered within {_CONNECT_S} s"]

    def init() -> None:
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            failures.clear()
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=init, daemon=True)
    thread.start()
    thread.join(_CONNECT_S)
    if failures:
        raise SetupError(f"Cannot connect to Ray at {address}: {str(failures[-1]).rstrip('.')}. {hint}")


class Nodes:
    """The living nodes that offer CPUs and run this autokernel. Raises SetupError if one runs another."""

    def __init__(self, progress: Progress) -> None:
        self.alive: list[Node] = []
        self._progress = progress
        self._look = ray.remote(num_cpus=0, max_calls=1, max_retries=1)(_portable_survey(node.versions()))
        self._known: dict[str, Node | None] = {}
        self._surveys: dict[str, Any] = {}
        deadline = time.monotonic() + node.SURVEY_S
        self.refresh(at_start=True)
        while self._surveys and time.monotonic() < deadline:  # a node may die before it answers
            ray.wait(list(self._surveys.values()), timeout=1)
            self.refresh(at_start=True)

    def refresh(self, *, at_start: bool = False) -> None:
        """Waits for no newcomer. After the start, it passes over one that does not fit."""
        living = {
            row["NodeID"]: row for row in ray.nodes() if row["Alive"] and row["Resources"].get("CPU", 0) >= 1
        }
        for name in living.keys() - self._known.keys() - self._surveys.keys():
            self._surveys[name] = self._look.options(label_selector={NODE_ID: name}).remote()
        for name, answer in list(self._surveys.items()):
            if name not in living:
                del self._surveys[name]
            elif ray.wait([answer], timeout=0)[0]:
                del self._surveys[name]
                try:
                    self._known[name] = None
                    self._known[name] = self._admit(living[name], answer)
                except SetupError as error:
                    if at_start and not isinstance(error, MachineError):
                        raise
                    self._progress.note(f"{error} It gets no work.")
        self.alive = [found for name in living if (found := self._known.get(name))]

    def _admit(self, row: dict[str, Any], answer: Any) -> Node:
        title = f"The Ray node {row['NodeManagerHostname']} ({row['NodeManagerAddress']})"
        try:
            survey = ray.get(answer)
        except ray.exceptions.RayError as error:
            raise MachineError(f"{title} failed to describe itself: {last_line(error)}") from error
        if isinstance(survey, str):
            raise SetupError(f"{title} {survey}. Install the same torch and autokernel on every machine.")
        if warning := survey.containment.warning:
            if os.environ.get(CONTAINMENT) == "bubblewrap":
                raise SetupError(f"{title} fails {CONTAINMENT}=bubblewrap: {survey.containment.obstacle}.")
            self._progress.note(f"{title}: {warning}. Run autokernel doctor there.")
        resources = row["Resources"]
        return Node(row["NodeID"], int(resources["CPU"]), int(resources.get("GPU", 0)), survey)


def last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:400] or type(error).__name__


def _portable_survey(ours: dict[str, str]) -> Callable[[], node.Survey | str]:
    """An inner function travels whole, so it runs where autokernel does not."""

    def survey() -> node.Survey | str:
        try:
            from autokernel.executor.node import survey, versions

            theirs = versions()
        except ImportError as error:
            return f"cannot run autokernel {ours['autokernel']}: {error}"
        for name, version in ours.items():
            if theirs.get(name) != version:
                return f"has {name} version {theirs.get(name)}, but this machine has {version}"
        return survey()

    return survey
