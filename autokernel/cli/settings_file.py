"""Defaults for the flags of `optimize`, from autokernel.toml."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

import platformdirs
import typer

from autokernel.core.errors import SetupError
from autokernel.core.text import decode

_NAME = "autokernel.toml"


def load_defaults(context: typer.Context, given: Path | None) -> None:
    """The given file alone, or else the working folder's over the user's."""
    usual = [platformdirs.user_config_path("autokernel") / _NAME, Path(_NAME)]
    names = [parameter.name for parameter in context.command.params if parameter.envvar and parameter.name]
    context.default_map = {}
    for path in [given] if given else filter(Path.is_file, usual):
        context.default_map |= _read(path, names)


def _read(path: Path, names: list[str]) -> dict[str, Any]:
    try:
        table = tomllib.loads(decode(path.read_bytes(), str(path)))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    defaults: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if "key" in name.lower():
            raise SetupError(f"{path}: remove {key}. Keys are read from the environment only.")
        if name not in names:
            closest = difflib.get_close_matches(name, names, 1) or names
            raise SetupError(f"{path}: {key} is not a setting. Use {', '.join(closest)}.")
        # As text, each value meets the same checks as its flag.
        words = [str(each) for each in (value if isinstance(value, list) else [value])]
        defaults[name] = (
            [str(path.parent / os.path.expanduser(word)) for word in words]
            if name == "playbooks"
            else ",".join(words)
        )
    return defaults
