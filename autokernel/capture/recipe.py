"""What a model file needs to say about a model that was only named. Imports no torch."""

import os
import re
from pathlib import Path
from typing import Self

from autokernel.capture.templates import TEMPLATES
from autokernel.core.errors import SetupError
from autokernel.core.record import Record

_INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
_FLOATS = ("float32", "float16", "bfloat16", "float64")
_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "long": "int64"}
_INPUT = re.compile(r"(?:(\w+)=)?([1-9]\d*(?:[x,][1-9]\d*)*)(?::(\w+)(?::([1-9]\d*))?)?")


class Input(Record):
    name: str | None
    shape: tuple[int, ...]
    dtype: str | None = None  # None: the model's own guess, or float32
    below: int | None = None  # integers are drawn from 0 up to this

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _INPUT.fullmatch(text.strip())):
            raise SetupError(
                f"--input {text} is not [NAME=]SHAPE[:DTYPE[:BELOW]], like 8x64 or ids=1x128:int64:30000."
            )
        name, shape, dtype, below = found.groups()
        dtype = _ALIASES.get(dtype, dtype)
        if dtype not in (None, "bool", *_FLOATS, *_INTEGERS):
            raise SetupError(f"--input {text}: use one of {', '.join((*_FLOATS, *_INTEGERS))} and bool.")
        if (dtype in _INTEGERS) != bool(below):
            raise SetupError(
                f"--input {text}: integers, and only they, need a bound, like 1x128:int64:30000."
            )
        sizes = tuple(map(int, re.split("[x,]", shape)))
        return cls(name=name, shape=sizes, dtype=dtype, below=int(below) if below else None)

    @property
    def expression(self) -> str:
        if self.dtype == "bool":
            return f"torch.rand({self.shape}) < 0.5"
        cast = "" if self.dtype in (None, "float32", "int64") else f", dtype=torch.{self.dtype}"
        if self.below:
            return f"torch.randint({self.below}, {self.shape}{cast})"
        return f"torch.randn({self.shape}{cast})"


class Recipe(Record):
    """All text but `title` is Python."""

    title: str
    module: str  # to import
    root: Path | None = None  # a folder that must be on the module path for that
    builder: str  # an attribute of the module
    arguments: tuple[str, ...] = ()
    checkpoint: Path | None = None
    inputs: tuple[Input, ...] = ()
    settled: dict[str, str] = {}  # noqa: RUF012  keyword inputs that are not drawn

    def source(self) -> str:
        """The text of a model file for the working folder. It needs no autokernel."""
        # A module called `model` would be hidden by the variable.
        plain = self.module.isidentifier() and self.module not in ("model", "Model", "state")
        return TEMPLATES.get_template("model.py.j2").render(
            **dict(self),
            alias=self.module if plain else "source",
            is_importable=all(part.isidentifier() for part in self.module.split(".")),
            uses_paths=bool(self.root or self.checkpoint) or any("Path(" in each for each in self.arguments),
            path=path_expression,
            literal=repr,
        )


def path_expression(path: Path) -> str:
    """Relative to the model file where it lies under it, so that the two can move together."""
    path = Path(os.path.abspath(path))
    if not path.is_relative_to(Path.cwd()):
        return f"Path({str(path)!r})"
    return f"Path(__file__).parent / {str(path.relative_to(Path.cwd()))!r}"
