"""A function's own source, with the lines that it needs from its module and from the user's other modules."""

import ast
import importlib
import importlib.util
import inspect
import symtable
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from autokernel.core.errors import SetupError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def excerpt(module: ModuleType, name: str, local_files: Collection[Path]) -> str:
    """Source that defines `name` as `module` does, and imports none of `local_files`."""
    pieces = _Pieces(local_files)
    pieces.add(module, name)
    imports = sorted(dict.fromkeys(pieces.imports), key=lambda line: "__future__" not in line)
    return "\n\n\n".join(["\n".join(imports), *dict.fromkeys(pieces.statements)]).strip()


class _Pieces:
    def __init__(self, local_files: Collection[Path]) -> None:
        self.imports = ["import torch"]
        self.statements: list[str] = []
        self._local_files = local_files
        self._owners: dict[str, ModuleType] = {}

    def add(self, module: ModuleType, name: str) -> None:
        if name not in vars(module) or name.startswith("__"):
            return
        if owner := self._owners.get(name):
            if vars(owner)[name] is not vars(module)[name]:
                raise SetupError(
                    f"--region needs {name} from both {owner.__name__} and {module.__name__}. Rename one."
                )
            return
        source = inspect.getsource(module)
        body = ast.parse(source).body
        self.imports += [ast.unparse(each) for each in body if getattr(each, "module", None) == "__future__"]
        binding = [statement for statement in body if name in _bound(statement)]
        if not binding:
            raise SetupError(
                f"--region cannot find where {module.__name__} defines {name}. Import it by name."
            )
        if isinstance(binding[-1], ast.Import | ast.ImportFrom):
            return self._add_import(module, binding[-1], name)
        self._owners[name] = module
        for statement in binding:
            for used in sorted(_free(statement)):
                self.add(module, used)
            first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
            self.statements.append("\n".join(source.split("\n")[first - 1 : statement.end_lineno]))

    def _add_import(self, module: ModuleType, statement: ast.Import | ast.ImportFrom, name: str) -> None:
        value = vars(module)[name]
        if isinstance(value, ModuleType) and self._is_local(value):
            raise SetupError(
                f"--region cannot follow the module {name} from {module.__name__}. "
                f"Import what the function needs by name: from {value.__name__} import ..."
            )
        aliases = [alias for alias in statement.names if name in _bound(alias)]
        if isinstance(statement, ast.Import):
            return self.imports.append(ast.unparse(ast.Import(aliases)))
        relative = "." * statement.level + (statement.module or "")
        origin = importlib.import_module(importlib.util.resolve_name(relative, module.__package__))
        if not self._is_local(origin):
            return self.imports.append(ast.unparse(ast.ImportFrom(origin.__name__, aliases, 0)))
        self.add(origin, aliases[-1].name)
        if aliases[-1].name != name:
            self.statements.append(f"{name} = {aliases[-1].name}")

    def _is_local(self, module: ModuleType) -> bool:
        return Path(getattr(module, "__file__", None) or "").resolve() in self._local_files


def _bound(node: ast.AST) -> set[str]:
    """The module's names that a statement defines."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.comprehension) or (
        isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
    ):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound(child)}


def _free(statement: ast.stmt) -> set[str]:
    """The module's names that a statement reads. A function's arguments and locals hide them."""
    tables, names = [symtable.symtable(ast.unparse(statement), "<region>", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {
            each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
        }
    return names
