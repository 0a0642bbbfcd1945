"""Turns failures and signals into exit codes and a few lines of text."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from autokernel.core.errors import SetupError

REJECTED = 1
BAD_SETUP = 2
INTERRUPTED = 130


@contextmanager
def guarded() -> Iterator[None]:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except BaseException as error:
        # An import that is cut short can turn the interrupt into any other exception.
        if interrupted or isinstance(error, KeyboardInterrupt):
            _leave("Interrupted.", INTERRUPTED)
        from autokernel.sandbox.worker import WorkerError

        if isinstance(error, WorkerError):
            _leave(f"Error: a worker process failed: {str(error).strip().splitlines()[-1]}", BAD_SETUP)
        if isinstance(error, SetupError | OSError):
            _leave(f"Error: {error}", BAD_SETUP)
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _leave(message: str, code: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(code)
