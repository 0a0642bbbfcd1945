"""Writes a model file for a model that is only named: `hf:NAME`, or a class or factory. Imports no torch."""

import ast
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from autokernel.capture.recipe import Input, Recipe
from autokernel.core.errors import SetupError
from autokernel.core.progress import Progress
from autokernel.pipeline.setup import require_file
from autokernel.sandbox.worker import Worker

_HUB = "autokernel.capture.hub:Hub"
_HUB_LIMIT_S = 600


def model_file(
    model: str, inputs: Sequence[str], init: str | None, checkpoint: Path | None, progress: Progress
) -> Path:
    """`model` if it is a model file already, or else a new file in the working folder."""
    has_flags = bool(inputs or init or checkpoint)
    is_file = Path(model).is_file() or (model.endswith(".py") and ":" not in model)
    if is_file and not has_flags:
        return Path(model).resolve()
    is_bare = not is_file and ":" not in model
    if is_bare and ("/" in model or not has_flags):  # so it cannot be a module either
        raise SetupError(
            f"{model} is not a file. Give the path of a Python file, package.module:Name, "
            f"or for a Hugging Face repository or folder, hf:{model}"
        )
    if checkpoint and not checkpoint.is_file():
        raise SetupError(f"--checkpoint {checkpoint} is not a file.")
    given, arguments = list(map(Input.parse, inputs)), _parse_init(init)
    if model.startswith("hf:") and not is_file:
        location = os.path.expanduser(model.removeprefix("hf:"))  # a shell leaves a ~ after hf: alone
        with progress.step(f"Reading the configuration of {model}"), Worker(_HUB) as worker:
            recipe = worker.call("recipe", location, given, timeout_s=_HUB_LIMIT_S)
        name = Path(os.path.abspath(location)).name
    else:
        recipe = _from_code(f"{model}:Model" if is_file or is_bare else model, given)
        name = recipe.module if recipe.builder == "Model" else recipe.builder
    arguments = _merged(*recipe.arguments, *arguments)
    recipe = recipe.model_copy(update={"arguments": arguments, "checkpoint": checkpoint})
    path = _write(re.sub(r"\W+", "_", name).strip("_").lower(), recipe.source())
    progress.note(f"The model file is {path.name}. To change its inputs, edit it and name it as the model.")
    return path


def _from_code(model: str, inputs: Sequence[Input]) -> Recipe:
    module, _, builder = model.rpartition(":")
    root = None
    if module.endswith(".py") or Path(module).is_file():
        require_file(Path(module))
        file = Path(module).resolve()
        root = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
        module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if not (module and all(part.isidentifier() for part in builder.split("."))):
        raise SetupError(f"{model} is not a file, hf:NAME, package.module:Name or FILE.py:Name.")
    if not inputs:
        raise SetupError(f"Say what {model} takes: one --input for each tensor, like --input 1x3x224x224.")
    names = [each.name for each in inputs if each.name]
    if names and len(set(names)) != len(inputs):
        raise SetupError("Give each --input a name of its own, or none of them a name.")
    root = None if root == Path.cwd() else root  # a model file's own folder is on the path already
    return Recipe(title=model, module=module, root=root, builder=builder, inputs=tuple(inputs))


def _parse_init(text: str | None) -> tuple[str, ...]:
    try:
        call = ast.parse(f"build({text or ''})", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError(text)
        for value in (*call.args, *(keyword.value for keyword in call.keywords)):
            ast.literal_eval(value)
    except (SyntaxError, ValueError, TypeError):
        raise SetupError(
            f"--init {text} is not a list of literal arguments, like --init \"'resnet18', num_classes=10\"."
        ) from None
    return tuple(map(ast.unparse, (*call.args, *call.keywords)))


def _merged(*arguments: str) -> tuple[str, ...]:
    """In an order that Python takes. Of two values for one keyword, the later one holds."""
    positional, keywords = [], {}
    for argument in arguments:
        if keyword := re.match(r"\w+=|\*\*.+", argument):
            keywords[keyword[0]] = argument
        else:
            positional.append(argument)
    return *positional, *keywords.values()


def _write(name: str, source: str) -> Path:
    """Never over another file: the user may have edited or patched it."""
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    paths = (Path(f"{name}_model{suffix}.py").absolute() for suffix in suffixes)
    path = next(p for p in paths if not p.exists() or (p.is_file() and p.read_bytes() == source.encode()))
    if not path.exists():
        path.write_bytes(source.encode())
    return path
