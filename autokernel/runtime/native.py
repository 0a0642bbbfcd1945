"""The calls into team.cpp."""

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from .build import build

Table = ctypes.Array[ctypes.c_int64]


def table(values: Sequence[int]) -> Table:
    return (ctypes.c_int64 * len(values))(*values)


def address_of(library: ctypes.CDLL, function: str) -> int:
    return ctypes.cast(library[function], ctypes.c_void_p).value or 0


def team_source() -> str:
    return Path(__file__).with_name("team.cpp").read_text(encoding="utf-8")


@functools.cache
def load_team() -> tuple[ctypes.CDLL, Table]:
    team = ctypes.CDLL(str(build(team_source())))
    team.checksum.restype = ctypes.c_uint64
    torch_library = ctypes.CDLL(torch._C.__file__)
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    return team, table([address_of(torch_library, name) for name in names])


def team_size() -> int:
    """Torch's thread count. But OpenMP's pool does not survive a fork, and waiting for it would hang."""
    return torch.get_num_threads() if _first_launcher() == os.getpid() else 1


@functools.cache
def _first_launcher() -> int:
    return os.getpid()


def launch(steps: Table, bases: Table, threads: int) -> None:
    team, openmp = load_team()
    if team.run_team(openmp, steps, bases, threads):
        raise IndexError("index out of range")


def checksum(spans: Table) -> int:
    return load_team()[0].checksum(spans, ctypes.c_int64(len(spans) // 2))
