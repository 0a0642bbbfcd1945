"""The few lines that a patch adds to the model file."""

import ast
import re
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.patch.folder import folder_name
from autokernel.patch.render import render

_MARKER = "# Added by autokernel."
_FOLDER_NAMES = re.compile(rb"(?<=Its kernels are in )\w+(?=/;)|(?<=with_name\(.)\w+(?=.\) / .load\.py)")


def is_patched(model_path: Path) -> bool:
    return _MARKER.encode() in model_path.read_bytes()


def edited_source(model_path: Path) -> bytes:
    """The file with ASCII lines inserted where `Model` is complete. No other byte changes."""
    source = model_path.read_bytes()
    if is_patched(model_path):  # it may have been renamed since
        return _FOLDER_NAMES.sub(folder_name(model_path).encode(), source)
    try:
        statements = ast.parse(source, str(model_path)).body
    except SyntaxError as error:
        raise SetupError(f"{model_path}:{error.lineno}: syntax error: {error.msg}") from error
    lines = source.splitlines(keepends=True)
    place = _last_line_of_model(statements) or len(lines)
    before, after = b"".join(lines[:place]), b"".join(lines[place:])
    found = re.search(rb"\r\n|\r|\n", source)
    newline = found[0] if found else b"\n"
    if not before.endswith((b"\n", b"\r")):
        before += newline
    added = render("edit.py", marker=_MARKER, folder=folder_name(model_path))
    return before + added.encode("ascii").replace(b"\n", newline) + after


def _last_line_of_model(statements: list[ast.stmt]) -> int | None:
    binding = [each for each in statements if _binds_model(each) and not _is_main_block(each)]
    if not binding:
        main = next((each for each in statements if _is_main_block(each)), None)
        return main.lineno - 1 if main else None
    end = binding[-1].end_lineno
    for statement in statements:  # those that follow a semicolon
        if statement.lineno == end:
            end = statement.end_lineno
    return end


def _binds_model(node: ast.AST) -> bool:
    match node:
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            return node.name == "Model"
        case ast.alias():
            return (node.asname or node.name) in ("Model", "*")
        case ast.Name():
            return node.id == "Model" and isinstance(node.ctx, ast.Store)
    return any(_binds_model(child) for child in ast.iter_child_nodes(node))


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
