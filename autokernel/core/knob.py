"""The choices that the generator leaves to the search."""

from collections.abc import Iterable
from typing import Literal

from autokernel.core.record import Record

Choices = dict[str, str]
Concern = Literal["compute", "memory", "threading", "fusion"]
DIRECT = "direct"  # a knob that offers this value has others that round more coarsely


class Knob(Record):
    name: str
    values: tuple[str, ...]  # the default first, then in order of promise
    concern: Concern

    @property
    def kind(self) -> str:
        """Its name without the kernel that it belongs to."""
        return self.name.rpartition(".")[2]


def knob(name: str, concern: Concern, values: Iterable[object]) -> Knob:
    """Repeated values count once."""
    return Knob(name=name, concern=concern, values=tuple(dict.fromkeys(map(str, values))))
