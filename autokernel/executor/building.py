"""Compiles a candidate's C++ or CUDA ahead of its evaluation, so that no device waits for a compiler.

The source is read from the candidate's text, and none of its code runs. The results are entries of the build
cache, which are named by their source: whatever was not built here, the harness builds as usual.
"""

import ast
import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from autokernel.executor.mirror import write_whole
from autokernel.sandbox.folder import user_build_cache
from autokernel.sandbox.worker import Worker, WorkerError

_BUILD_S = 180


def native_source(candidate: str, gpu: str | None) -> str | None:
    """The literal text that the candidate gives its Program: the CUDA source for a GPU, or else the C++."""
    try:
        nodes = list(ast.walk(ast.parse(candidate)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    assigned = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == ("cuda_source" if gpu else "source"):
            value = assigned.get(node.value.id) if isinstance(node.value, ast.Name) else node.value
            if isinstance(value, ast.Constant) and isinstance(value.value, str):
                return value.value
    return None


def build_ahead(source: str, gpu: str | None) -> dict[str, bytes]:
    """The cache's files for `source`. A compiler reads what a source tells it to, so it is contained too."""
    try:
        with Worker("autokernel.executor.building:Builder", contained=True, preload=["torch"]) as builder:
            return builder.call("build", source, gpu, timeout_s=_BUILD_S)
    except WorkerError:  # the harness meets the same fault, and words it
        return {}


@contextlib.contextmanager
def lent_to_cache(files: Mapping[str, bytes]) -> Iterator[None]:
    """Contained workers that start meanwhile find `files` built."""
    cache = user_build_cache().resolve()
    inside = {
        path: content
        for name, content in files.items()
        if cache in (path := (cache / name).resolve()).parents
    }
    entries = {cache / path.relative_to(cache).parts[0] for path in inside}
    added = [entry for entry in entries if not entry.exists()]
    try:
        for path, content in inside.items():
            if any(map(path.is_relative_to, added)):
                write_whole(path, [content])
        yield
    finally:
        for entry in added:
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink(missing_ok=True)


class Builder:
    def build(self, source: str, gpu: str | None) -> dict[str, bytes]:
        from autokernel.runtime.build import build, cache_folder
        from autokernel.runtime.cuda_build import build_cuda

        def files() -> set[Path]:
            return {path for path in cache_folder().rglob("*") if path.is_file()}

        before = files()
        if gpu:
            build_cuda(source, gpu)
        else:
            build(source)
        return {str(path.relative_to(cache_folder())): path.read_bytes() for path in files() - before}
