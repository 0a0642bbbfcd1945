"""Carries a candidate to another worker with its libraries, so that it is not built again."""

import inspect
import tempfile
from pathlib import Path

import torch

from autokernel.capture.model_file import import_file
from autokernel.runtime.build import cache_folder

Kit = tuple[bytes, dict[str, bytes]]  # the file, and the libraries by name


def pack(candidate: type[torch.nn.Module]) -> Kit:
    """In a contained worker, links stand for what was built before it started."""
    built = (path for path in cache_folder().glob("*.so") if not path.is_symlink())
    return Path(inspect.getfile(candidate)).read_bytes(), {path.name: path.read_bytes() for path in built}


def unpack(kit: Kit) -> type[torch.nn.Module]:
    source, libraries = kit
    for name, content in libraries.items():
        if not (path := cache_folder() / Path(name).name).exists():
            path.write_bytes(content)
    file = Path(tempfile.mkdtemp(), "leader.py")
    file.write_bytes(source)
    return import_file(file).ModelNew
