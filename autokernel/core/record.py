"""The base of everything that is stored or sent between processes."""

import hashlib

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


def digest(text: str) -> str:
    """The name under which a piece of text is stored."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]
