"""Makes problems of one function's calls, with its own source as the reference."""

import importlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from inspect import Parameter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from autokernel.capture.domains import looks_like_mask, seen_range
from autokernel.capture.excerpt import excerpt
from autokernel.capture.model_file import ModelFile, user_code
from autokernel.capture.problem_file import problem_source, stand_in
from autokernel.capture.recording import snapshot
from autokernel.capture.tensors import spec_of, store, without_overlap
from autokernel.core.errors import SetupError
from autokernel.core.problem import Problem, StoredTensor
from autokernel.core.record import digest
from autokernel.runtime.fingerprint import call_signature
from autokernel.runtime.interception import find_function, interception_of, is_plain

_MOST_SIGNATURES = 16


@dataclass
class Calls:
    """Those of one call of the model that have the same layouts and constants."""

    arguments: dict[str, Any]  # of the first
    seconds: list[float] = field(default_factory=list)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}


class Function:
    def __init__(self, region: str, file: ModelFile, model: torch.nn.Module) -> None:
        self.module_name, _, self.name = region.rpartition(":")
        self._module = _import(self.module_name, file)
        found = find_function(model, self._module.__name__, self.name)
        if not hasattr(self._module, self.name):
            raise SetupError(f"--region {region}: {self._module.__file__} does not define {self.name}.")
        if not isinstance(found, FunctionType) or found.__closure__:
            raise SetupError(f"--region {region} is not a plain Python function at the top of its module.")
        self.function = found
        self.interception = interception_of(found)

    def record(self, run_model: Callable[[], object], wait: Callable[[], None]) -> dict[str, Calls]:
        """By signature. `wait` returns once the device is idle."""
        seen: dict[str, Calls] = {}

        def handle(arguments: dict[str, Any]) -> Any:
            signature = call_signature((), arguments)
            if signature not in seen:
                self._require_simple(arguments, len(seen))
                kept = {
                    name: snapshot(v) if isinstance(v, torch.Tensor) else v for name, v in arguments.items()
                }
                seen[signature] = Calls(kept)
            wait()
            start = time.perf_counter()
            result = self.interception.original(arguments)
            wait()
            seen[signature].seconds.append(time.perf_counter() - start)
            return result

        with self.interception.by(handle):
            run_model()
        if not seen:
            raise SetupError(
                f"--region: the model does not call {self.name} on the inputs from get_inputs()."
            )
        return seen

    def write_problem(self, calls: Calls, folder: Path, local_files: Collection[Path]) -> Problem:
        tensors = {name: without_overlap(tensor) for name, tensor in calls.tensors.items()}
        stored = {name: _stored(tensor, folder) for name, tensor in tensors.items()}
        spelled = {name: name if name in tensors else repr(value) for name, value in calls.arguments.items()}
        given = [
            text if self._kind(name) == Parameter.POSITIONAL_ONLY else f"{name}={text}"
            for name, text in spelled.items()
        ]
        source = problem_source(
            name=self.name,
            definitions=excerpt(self._module, self.name, local_files),
            arguments=list(tensors),
            inputs=[stand_in(tensor, stored[name], is_weight=False) for name, tensor in tensors.items()],
            lines=[f"return {self.name}({', '.join(given)})"],
        )
        file = f"{self.name}_{digest(source)[:8]}.py"
        (folder / file).write_text(source, encoding="utf-8")
        return Problem(folder=folder, file=file, inputs=tuple(stored.values()), state={})

    def _kind(self, name: str) -> int:
        return self.interception.signature.parameters[name].kind

    def _require_simple(self, arguments: dict[str, Any], signatures: int) -> None:
        if signatures == _MOST_SIGNATURES:
            raise SetupError(
                f"--region: {self.name} is called with more than {_MOST_SIGNATURES} sets of shapes."
            )
        for name, value in arguments.items():
            gathers = self._kind(name) in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
            if gathers or not (isinstance(value, torch.Tensor) or is_plain(value)):
                raise SetupError(
                    f"--region: the argument {name} of {self.name} is a {type(value).__name__}. "
                    "Give the function named arguments that are tensors, numbers, strings or None."
                )
            if isinstance(value, torch.Tensor) and (value.is_complex() or not value.numel()):
                raise SetupError(
                    f"--region: the argument {name} of {self.name} is an empty or complex tensor, "
                    "on which no kernel can be checked."
                )
        if not any(isinstance(value, torch.Tensor) for value in arguments.values()):
            raise SetupError(
                f"--region: {self.name} takes no tensor, so there is nothing to check a kernel on."
            )


def _import(name: str, file: ModelFile) -> ModuleType:
    if name in (file.path.stem, file.path.name):
        return file.module
    with user_code(file.path, f"importing {name} for --region"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise SetupError(
                f"--region: there is no module {error.name} where {file.path.name} can import it."
            ) from None


def _stored(tensor: torch.Tensor, folder: Path) -> StoredTensor:
    return StoredTensor(
        file=store(tensor, folder),
        spec=spec_of(tensor),
        valid_range=seen_range(tensor),
        is_mask=looks_like_mask(tensor),
    )
