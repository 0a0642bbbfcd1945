"""Text files from the user."""

import io

from autokernel.core.errors import SetupError


def decode(content: bytes, name: str) -> str:
    """UTF-8, with or without a BOM, and any line endings."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise SetupError(f"{name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None
