"""Search-and-replace edits to a parent's source."""

import re
from collections.abc import Sequence

EDIT = re.compile(
    r"^<{5,9} SEARCH *\n(?P<old>.*?)^={5,9} *\n(?P<new>.*?)^>{5,9} REPLACE *$", re.MULTILINE | re.DOTALL
)
_OPENING = re.compile(r"^<{5,9} SEARCH", re.MULTILINE)
_IDEA = re.compile(r"^\W*Idea:\W*(.+)$", re.MULTILINE)


class UnusableReplyError(Exception):
    """The message tells the model what to do instead."""


def has_edits(text: str) -> bool:
    return _OPENING.search(text) is not None


def apply_edits(parent: str, text: str) -> str:
    """All of the edits in `text` in order, or none. Its line "Idea: ..." becomes the file's first comment."""
    edits = EDIT.findall(text)
    if len(edits) != len(_OPENING.findall(text)):
        raise UnusableReplyError("An edit lacks its ======= or its >>>>>>> REPLACE line.")
    before = lines = _lines(parent)
    for number, (old, new) in enumerate(edits, start=1):
        wanted = _lines(old)
        starts = _find(lines, wanted) if old.strip() else []
        if len(starts) != 1:
            found = f"matches {len(starts)} places" if starts else "matches nothing"
            raise UnusableReplyError(
                f"The SEARCH text of edit {number} {found}, so no edit was made. Copy whole lines of the "
                "candidate exactly, enough of them to be unique, or send the whole file."
            )
        lines = [*lines[: starts[0]], *_lines(new), *lines[starts[0] + len(wanted) :]]
    if lines == before:
        raise UnusableReplyError("The edits change nothing.")
    if idea := _IDEA.search(EDIT.sub("", text)):
        comment = re.sub(r"coding[:=]", "coding", idea[1].strip()[:300])  # Python would read a file encoding
        lines = [f"# {comment}", *(lines[1:] if lines and lines[0].startswith("#") else lines)]
    return "".join(f"{line}\n" for line in lines)


def _lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def _find(lines: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Indentation counts only if it tells two places apart."""
    for tidy in (str.rstrip, str.strip):
        have, want = [tidy(line) for line in lines], [tidy(line) for line in wanted]
        if starts := [start for start in range(len(have)) if have[start : start + len(want)] == want]:
            return starts
    return []
