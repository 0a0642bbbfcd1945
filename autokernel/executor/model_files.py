"""The local files that a model file uses, found by reading it: the driver may be unable to run it."""

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from autokernel.patch.diff import patch_root
from autokernel.sandbox.keys import holds_a_key, key_files

_LONGEST_NAME = 200
_INSTALLED = {"site-packages", "dist-packages", "__pycache__"}


def import_roots() -> list[Path]:
    """The folders of the user's own on this process's module path, such as those of PYTHONPATH."""
    others = [Path(sys.prefix), Path(sys.base_prefix), Path(sysconfig.get_path("stdlib"))]
    roots = [Path(entry).resolve() for entry in sys.path if entry and os.path.isdir(entry)]
    return [
        root
        for root in roots
        if _INSTALLED.isdisjoint(root.parts) and not any(map(root.is_relative_to, others))
    ]


def model_files(model_path: Path) -> tuple[set[Path], set[Path]]:
    """The file, the local modules and packages that it imports, what their strings name, and so on.

    Hidden files are left out. Whatever looks like a key is returned apart.
    """
    top = patch_root(model_path)
    # A script often puts the folder above it on the module path.
    above = [folder for folder in model_path.parents[1:] if folder.is_relative_to(top)]
    roots = [model_path.parent, *(above or model_path.parents[1:2]), *import_roots()]
    secrets = key_files([Path.cwd(), model_path.parent])
    found: set[Path] = set()
    withheld: set[Path] = set()
    waiting = [model_path]
    while waiting:
        file = waiting.pop()
        if file in found or file in withheld or not os.access(file, os.R_OK):
            continue
        if holds_a_key(file) or any(map(file.resolve().is_relative_to, secrets)):
            withheld.add(file)
            continue
        found.add(file)
        if file.suffix == ".py" or file == model_path:
            waiting += _used_by(file, roots, model_path)
    return found, withheld


def _used_by(file: Path, roots: list[Path], model_path: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # loading it gives the better message
        return
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names = [text for text in strings if 0 < len(text) <= _LONGEST_NAME and text.isprintable()]
    modules += [name for name in names if re.fullmatch(r"\w+(\.\w+)*", name)]  # for import_module
    for name in {module.partition(".")[0] for module in modules} - {"autokernel"}:
        for root in {file.parent, *roots}:
            yield from _files_at(root / f"{name}.py")
            yield from (inner for inner in _files_at(root / name) if inner.suffix in (".py", ".so"))
    for name in (name for name in names if not os.path.isabs(name)):
        for root in {file.parent, Path.cwd(), *roots[:2]}:
            path = Path(os.path.normpath(root / name))
            if not model_path.is_relative_to(path) and not path.name.startswith("."):
                yield from _files_at(path)
    if any(isinstance(node, ast.Name) and node.id == "__file__" for node in nodes):  # it may compute a name
        beside = (path for path in file.parent.iterdir() if path.suffix != ".py" and path.name[0] != ".")
        yield from filter(os.path.isfile, beside)


def _files_at(path: Path) -> Iterator[Path]:
    if os.path.isfile(path):
        yield path
    for folder, folders, files in os.walk(path):
        if "pyvenv.cfg" in files:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _INSTALLED]
        paths = (Path(folder, name) for name in files if not name.startswith("."))
        yield from filter(os.path.isfile, paths)
