"""A headless Chromium and a dashboard's process, for the benchmark and the tests."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from autokernel.core.errors import SetupError

if TYPE_CHECKING:
    from playwright.sync_api import Browser

_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
_LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, _PROGRAMS)), None)


@contextmanager
def chromium() -> Iterator["Browser"]:
    try:
        from playwright.sync_api import sync_playwright
    except ModuleNotFoundError as error:
        raise SetupError("This needs playwright. Install it: pip install playwright") from error
    if (program := find_chromium()) is None:
        raise SetupError("This needs Chromium on PATH. On Debian: apt-get install chromium-headless-shell")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=[_LOOPBACK_ONLY]) as browser,
    ):
        yield browser


@contextmanager
def running_dashboard(session: Path) -> Iterator[str]:
    """The address that the command prints."""
    command = [sys.executable, "-m", "autokernel", "dashboard", str(session)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            if not (address := process.stdout.readline().strip()):
                raise SetupError(f"The dashboard did not start. {process.communicate()[1].strip()}")
            yield address
        finally:
            process.kill()
