"""Bubblewrap builds the walls, and a process that has already imported torch steps inside them.

Run as a module, this tries that out, and fails with the reason if it does not work here.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_NS_GET_USERNS = 0xB701
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_VERSION_3 = 0x20080522
_ATTEMPTS = 3
GPU_FILES = ("/dev/nvidia", "/dev/dxg", "/dev/kfd", "/dev/dri")  # how their names start; dxg is WSL's


def build(options: Sequence[str], hidden: Sequence[Path] = ()) -> tuple[subprocess.Popen[bytes], int]:
    """Walls that stand while the returned process lives, and the id of the first process inside."""
    devices = [name for name in map(str, Path("/dev").iterdir()) if name.startswith(GPU_FILES)]
    for _ in range(_ATTEMPTS):  # something to hide may vanish before it is covered
        reader, writer = os.pipe()
        command = [
            *(shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"),
            *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
            *(word for device in devices for word in ("--dev-bind-try", device, device)),
            *_covering([*hidden, *_sockets()]),
            *(*options, "--remount-ro", "/dev", "--chdir", "/", "--info-fd", str(writer)),
            *("/bin/sh", "-c", "echo; read _"),
        ]
        pipe = subprocess.PIPE
        with open(reader, "rb") as info:
            holder = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=[writer], env={}
            )
            os.close(writer)
            if holder.stdout and holder.stdout.readline():
                return holder, json.load(info)["child-pid"]
            complaint = holder.communicate()[1].decode(errors="replace").strip()
    raise OSError(complaint)


def _sockets() -> list[Path]:
    """A read-only mount does not stop a connection to Docker's, Ray's or an SSH agent's socket."""
    rows = [line.split(maxsplit=7) for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()]
    named = {row[7] for row in rows if len(row) == 8 and row[7].startswith("/")}
    known = ("/run/docker.sock", "/run/containerd", "/run/user", "/run/secrets", "/run/dbus")
    return [Path(os.path.realpath(path)) for path in (*named, *known)]


def _covering(paths: Sequence[Path]) -> list[str]:
    options: list[str] = []
    for path in sorted(set(paths)):
        if not os.path.exists(path) or path.is_relative_to("/dev") or not set(paths).isdisjoint(path.parents):
            continue
        name = str(path)
        options += (
            ["--tmpfs", name, "--remount-ro", name] if path.is_dir() else ["--ro-bind", os.devnull, name]
        )
    return options


def enter(first_process: int) -> None:
    """Returns in a new process inside the walls. The calling process waits for it, and ends as it does."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(status: int, doing: str) -> None:
        if status != 0:
            raise OSError(f"{doing}: {os.strerror(ctypes.get_errno())}")

    kinds = ("net", "ipc", "uts", "pid", "mnt", "user")
    spaces = [os.open(f"/proc/{first_process}/ns/{kind}", os.O_RDONLY) for kind in kinds]
    # Bubblewrap may nest two user namespaces. The outer one owns the others.
    spaces.insert(0, fcntl.ioctl(spaces[0], _NS_GET_USERNS))
    user = os.stat("/proc/self/ns/user").st_ino
    for kind, space in zip(("user", *kinds), spaces, strict=True):
        if kind != "user" or user != os.fstat(space).st_ino:
            check(libc.setns(space, 0), f"entering the {kind} namespace")
        if kind == "user":
            user = os.fstat(space).st_ino
        os.close(space)
    for capability in range(64):
        libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    check(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "giving up privileges")
    header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    check(libc.capset(header, nothing), "dropping capabilities")
    if child := os.fork():
        os.closerange(3, 1024)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code < 0:
            with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code)
    os.setsid()  # or a signal to its own group would reach processes outside


def _gpu_answers() -> bool:
    """Asked in a child, because a process that has started CUDA cannot enter a namespace."""
    if not (child := os.fork()):
        with contextlib.suppress(OSError):
            cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            # A context opens more device files than cuInit does.
            os._exit(min(1, cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)))
        os._exit(1)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    try:
        has_gpu = _gpu_answers()  # this also creates the device files
        walls, inside = build(())
        enter(inside)
        if has_gpu and not _gpu_answers():
            raise OSError("CUDA does not start inside it")
    except OSError as error:
        sys.exit(str(error))
    os._exit(0)  # an orderly exit would take the walls down first
