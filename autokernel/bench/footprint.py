"""Finds the largest tensor of a model's call without making any. Lives in a Worker."""

from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autokernel.capture.model_file import ModelFile


class Footprint:
    def largest_bytes(self, path: Path) -> int:
        file = ModelFile(path)
        with FakeTensorMode(allow_non_fake_inputs=True), _Largest() as largest:
            file.run(file.build(), file.inputs())
        return largest.nbytes


class _Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor):
                self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return results
