"""The choices that the generator leaves to the search."""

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
