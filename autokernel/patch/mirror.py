"""A patched copy of a model file, among links to everything that surrounds the original."""

import contextlib
from pathlib import Path

from autokernel.patch.edit import edited_source
from autokernel.patch.folder import Files, folder_name, write_folder


def write_patched_copy(model_path: Path, files: Files, root: Path) -> Path:
    """Mirrors the model's folder and its ancestors under `root`, so that paths from `__file__` resolve."""
    path = model_path.resolve()
    copy = root / path.relative_to(path.anchor)
    copy.parent.mkdir(parents=True)
    copy.write_bytes(edited_source(path))
    write_folder(files, copy.with_name(folder_name(path)))
    for original, mirrored in zip(path.parents, copy.parents, strict=False):
        with contextlib.suppress(PermissionError):
            for entry in original.iterdir():
                link = mirrored / entry.name
                if entry.name != "__pycache__" and not link.exists():
                    link.symlink_to(entry)
    return copy
