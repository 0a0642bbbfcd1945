"""The format of a playbook: Markdown in which each `##` section is one move."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, get_args

from pydantic import ConfigDict, Field, ValidationError

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend
from autokernel.core.knob import Concern
from autokernel.core.record import Record
from autokernel.core.text import decode
from autokernel.playbooks.operators import Operator

Tier = Literal["sizes", "memory", "compute", "scheduling", "architecture", "operators"]
LONGEST_ENTRY = 12_000  # characters

_FIELD = re.compile(r"[-*+]\s+(\w+):\s*(.*)")
_MOVE = re.compile(r"^[-*+]\s+move:", re.MULTILINE)
_HEADING = re.compile(r"##\s")
_LISTS = ("backends", "bottlenecks", "hardware", "operators", "knobs")
_FIELDS = ("move", "concern", "tier", *_LISTS)


class Entry(Record):
    """An empty list sets no condition."""

    model_config = ConfigDict(str_strip_whitespace=True)

    id: str
    move: str = Field(min_length=1)
    text: str = Field(max_length=LONGEST_ENTRY)
    own: bool = False  # from the user's folders
    tier: Tier | None = None
    concern: Concern | None = None
    backends: tuple[Backend, ...] = ()
    bottlenecks: tuple[str, ...] = ()
    hardware: tuple[str, ...] = ()
    operators: tuple[Operator, ...] = ()
    knobs: tuple[str, ...] = ()  # the kinds of the generator's knobs that make this move

    def snippets(self, language: str) -> list[str]:
        return re.findall(rf"^```{language}\n(.*?)^```$", self.text, re.MULTILINE | re.DOTALL)


def read_entries(file: Path, prefix: str, *, own: bool) -> list[Entry]:
    """The file's name gives the tier, and its folder's the back end, unless an entry says otherwise."""
    try:
        text = decode(file.read_bytes(), f"The playbook {file}")
    except OSError as error:
        raise SetupError(f"The playbook {file} cannot be read: {error.strerror}.") from None
    defaults = {
        "own": own,
        "tier": file.stem if file.stem in get_args(Tier) else None,
        "backends": [name for name in get_args(Backend) if name in (file.parent.name, file.stem)],
    }
    if not _MOVE.search(text):
        note = {"id": prefix, "move": f'Follow the notes "{file.stem}".', "text": text}
        return [_validate(defaults | note, str(file))] if text.strip() else []
    entries = []
    for number, heading, lines in _sections(text):
        place = f"{file}, line {number}"
        entries.append(_validate(defaults | _fields(lines, place) | {"id": f"{prefix}/{heading}"}, place))
    if not entries:
        raise SetupError(f"The playbook {file} has a move but no entry. Put a line `## name` above it.")
    return entries


def _sections(text: str) -> Iterator[tuple[int, str, list[str]]]:
    lines, starts, fenced = text.split("\n"), [], False
    for index, line in enumerate(lines):
        fenced ^= line.startswith("```")
        if _HEADING.match(line) and not fenced:
            starts.append(index)
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        yield start + 1, lines[start][3:].strip(), "\n".join(lines[start + 1 : end]).strip().split("\n")


def _fields(lines: list[str], place: str) -> dict[str, object]:
    fields: dict[str, object] = {}
    while lines and (field := _FIELD.fullmatch(lines[0].strip())):
        name, value = field.groups()
        if name not in _FIELDS:
            raise SetupError(f"The playbook {place}: `{name}` is not a field. Use {', '.join(_FIELDS)}.")
        words = [word.strip().lower() for word in value.split(",") if word.strip()]
        fields[name], lines = words if name in _LISTS else value, lines[1:]
        # An editor may put blank lines between the items of a list.
        rest = list(itertools.dropwhile(lambda line: not line.strip(), lines))
        if rest and (field := _FIELD.fullmatch(rest[0].strip())) and field[1] in set(_FIELDS) - fields.keys():
            lines = rest
    if "move" not in fields:
        raise SetupError(f"The playbook {place}: put a line `- move: What to do.` right under the heading.")
    return fields | {"text": "\n".join(lines)}


def _validate(fields: Mapping[str, object], place: str) -> Entry:
    try:
        return Entry.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"The playbook {place}: mend its {first['loc'][0]}. {first['msg']}.") from None
