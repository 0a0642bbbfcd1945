"""The wait for a model's first result in a fresh process. Lives in a Worker."""

import time
from pathlib import Path

import torch

from autokernel.capture.model_file import ModelFile
from autokernel.core.profile import Placement


class FirstResult:
    def seconds(self, path: Path, patched: bool) -> float:
        """From the built model on: with its patch, or else under `torch.compile`."""
        file = ModelFile(path, Placement(), keep_patch=patched)
        model, inputs = file.build(), file.inputs()
        start = time.perf_counter()
        file.run(model if patched else torch.compile(model), inputs)  # type: ignore[arg-type]
        return time.perf_counter() - start
