"""A candidate's source as coloured lines, and its diff to another."""

import difflib
import functools
import re
from typing import Literal, NamedTuple

from markupsafe import Markup, escape
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Number, String

_CLASSES = {Comment.Preproc: "k", Comment: "c", Keyword: "k", String: "s", Number: "n"}
_TRIPLE_QUOTES = re.compile("\"\"\"|'''")
_LONGEST_COLOURED = 400  # the lexers can take very long over one line


class Line(NamedTuple):
    kind: Literal["same", "added", "removed"]
    old_number: int | None
    number: int | None
    html: Markup


def source_lines(source: str) -> list[Line]:
    return [Line("same", None, number, html) for number, html in enumerate(_coloured(source), start=1)]


def diff_hunks(old: str, new: str) -> list[list[Line]]:
    """Empty if the two are the same."""
    before, after, hunks = _coloured(old), _coloured(new), []
    for group in difflib.SequenceMatcher(None, _split(old), _split(new)).get_grouped_opcodes():
        lines: list[Line] = []
        for change, old_start, old_end, start, end in group:
            if change == "equal":
                lines += (Line("same", old_start + n - start + 1, n + 1, after[n]) for n in range(start, end))
            else:
                lines += (Line("removed", n + 1, None, before[n]) for n in range(old_start, old_end))
                lines += (Line("added", None, n + 1, after[n]) for n in range(start, end))
        hunks.append(lines)
    return hunks


def _split(source: str) -> list[str]:
    return re.split(r"\r\n?|\n", source.rstrip("\r\n"))


def _coloured(source: str) -> list[Markup]:
    """Line by line, since relatives share most lines. What lies in triple quotes is taken for C++."""
    lines, quoted = [], False
    for text in _split(source):
        lines.append(_colour(text, "cpp" if quoted and not _TRIPLE_QUOTES.search(text) else "python"))
        quoted ^= len(_TRIPLE_QUOTES.findall(text)) % 2 == 1
    return lines


@functools.lru_cache(maxsize=50_000)
def _colour(text: str, language: str) -> Markup:
    if len(text) > _LONGEST_COLOURED:
        return escape(text)
    pieces = []
    for _, token, piece in _lexer(language).get_tokens_unprocessed(text + "\n"):
        name = next((name for kind, name in _CLASSES.items() if token in kind), None)
        html = escape(piece.removesuffix("\n"))
        pieces.append(Markup('<span class="{}">{}</span>').format(name, html) if name else html)
    return Markup().join(pieces)


_lexer = functools.cache(get_lexer_by_name)
