"""What a candidate's syntax says about its kind. Only library names count, so renaming moves nothing."""

import ast
import re

from autokernel.core.syntax import parse_or_error

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_SHARING = r"\b(ak\s*::|for_each\s*<|Sharing\s+\w+\s*=)\s*"
_NATIVE = {
    "dynamic sharing": re.compile(_SHARING + r"dynamic\b"),
    "one thread": re.compile(_SHARING + r"serial\b"),
    "persistent grid": re.compile(r"\bgridDim\s*\."),
}
_TRITON = {"dot": "matrix products", "num_programs": "persistent grid"}
_DEEPEST_LOOP = 2


def traits_of(source: str) -> tuple[str, ...]:
    tree = parse_or_error(source)
    if isinstance(tree, Exception):
        return ()
    nodes, traits = list(ast.walk(tree)), set[str]()
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    strings = [n.value for n in nodes if isinstance(n, ast.Constant) and id(n) not in docstrings]
    code = "\n".join(_NOT_CODE.sub(" ", text) for text in strings if isinstance(text, str))
    traits.update(trait for trait, pattern in _NATIVE.items() if pattern.search(code))
    kernels = [node for node in nodes if isinstance(node, ast.FunctionDef) and _is_jitted(node)]
    for node in (node for kernel in kernels for node in ast.walk(kernel)):
        if isinstance(node, ast.Attribute) and node.attr in _TRITON:
            traits.add(_TRITON[node.attr])
    if depth := min(_DEEPEST_LOOP, max(map(_loop_depth, kernels), default=0)):
        traits.add("nested loops" if depth > 1 else "a loop")
    return tuple(sorted(traits))


def _is_jitted(function: ast.FunctionDef) -> bool:
    return any(re.search(r"\bjit\b", ast.unparse(decorator)) for decorator in function.decorator_list)


def _loop_depth(node: ast.AST) -> int:
    inner = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt))
    return isinstance(node, ast.For | ast.While) + max(map(_loop_depth, inner), default=0)
