"""The base of everything that is stored or sent between processes."""

import hashlib

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


def digest(content: str | bytes) -> str:
    """The name under which a piece of text or a file is stored."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:16]
