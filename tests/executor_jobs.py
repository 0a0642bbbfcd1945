"""Jobs for the executors' tests. A Ray node imports them from here."""

import os

from autokernel.core.errors import SetupError


def copy_sibling(model_path, folder, progress):
    with progress.step("Copying"):
        progress.note(f"from {model_path}")
        (folder / "deep").mkdir()
        (folder / "deep" / "copy").write_bytes(model_path.with_name("layers.py").read_bytes())
    return {"copy": folder / "deep" / "copy"}


def count_aloud(count, progress):
    for number in range(count):
        progress.note(str(number))


def refuse(model_path, progress):
    raise SetupError(f"{model_path} is at fault")


def surroundings(model_path, progress):
    return dict(os.environ), sorted(path.name for path in model_path.parent.iterdir())
