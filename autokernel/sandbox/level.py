"""How well this machine can contain a candidate."""

import functools
import os
import shutil
import subprocess
import sys
from typing import Literal, NamedTuple

from autokernel.core.errors import SetupError
from autokernel.core.progress import Progress
from autokernel.sandbox import bubblewrap
from autokernel.sandbox.keys import environment_without_secrets

VARIABLE = "AUTOKERNEL_CONTAINMENT"


class Containment(NamedTuple):
    level: Literal["bubblewrap", "process"]
    obstacle: str = ""  # why the level is no higher

    @property
    def warning(self) -> str | None:
        if self.level == "bubblewrap":
            return None
        return f"candidates can reach the network and your files, because {self.obstacle}"


def containment() -> Containment:
    wanted = os.environ.get(VARIABLE) or "auto"
    if wanted not in ("auto", "bubblewrap", "process"):
        raise SetupError(f"{VARIABLE} is {wanted!r}. Set it to auto, bubblewrap or process.")
    if wanted == "process":
        return Containment("process", f"{VARIABLE} asks for it")
    obstacle = _obstacle() if shutil.which("bwrap") else "bubblewrap (bwrap) is not installed"
    if obstacle and wanted == "bubblewrap":
        raise SetupError(f"{VARIABLE} demands bubblewrap, but {obstacle}. Run autokernel doctor.")
    return Containment("process", obstacle) if obstacle else Containment("bubblewrap")


def announce_containment(progress: Progress) -> None:
    if warning := containment().warning:
        progress.note(f"Warning: {warning}. See autokernel doctor.")


@functools.cache
def _obstacle() -> str:
    """Asked once, so that nothing a candidate does can lower the level for the next."""
    trial = subprocess.run(
        [sys.executable, "-I", "-S", bubblewrap.__file__],
        env=environment_without_secrets(),
        capture_output=True,
        text=True,
        errors="replace",
    )
    return f"bubblewrap fails here ({trial.stderr.strip()[-300:]})" if trial.returncode else ""
