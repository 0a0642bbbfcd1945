"""What the C++ compiler said of a candidate's own loops, by the candidate's line numbers."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_REMARK = re.compile(r"^kernel\.cpp:(\d+):\d+: (?:optimized|missed|remark): +(.*)", re.MULTILINE)
_DONE = re.compile(r"loop vectorized using (\d+) byte|vectorized loop \(vectorization width: (\d+)")
_GAVE_UP = re.compile(r"couldn't vectorize loop|loop not vectorized \[")
_REASON = re.compile(r"(?:loop )?not vectorized: ([^:\[]*)|statement clobbers (memory)")
_MOST_LOOPS = 12


def vectoriser_report(libraries: Iterable[Path], candidate: str) -> str:
    """A line per loop, the missed ones first. Empty for libraries that the runtime did not build."""
    lines: list[str] = []
    for library in sorted(libraries):
        code, remarks = library.with_suffix(".cpp"), library.with_suffix(".remarks")
        if code.is_file() and remarks.is_file():
            text, report = (file.read_text(encoding="utf-8", errors="replace") for file in (code, remarks))
            lines += _describe(text, report, candidate)
    return "\n".join(sorted(lines, key=lambda line: "not vectorised" not in line)[:_MOST_LOOPS])


def _describe(code: str, remarks: str, candidate: str) -> Iterator[str]:
    lines = code.split("\n")
    for number, verdict in sorted(_verdicts(remarks).items()):
        text = lines[number - 1].strip() if number <= len(lines) else ""
        # The compiler leaves a loop alone that is already written in vectors, or that holds another.
        if "not vectorised" in verdict and not _is_scalar_and_innermost(lines[number - 1 :]):
            continue
        yield f"{_place(lines, number, candidate)} (`{text[:80]}`): {verdict}"


def _verdicts(remarks: str) -> dict[int, str]:
    """A loop may be compiled many times over. Its first success counts, which is the widest."""
    done: dict[int, str] = {}
    missed: dict[int, str] = {}
    loop = None
    for line, remark in _REMARK.findall(remarks):
        if width := _DONE.match(remark):
            size = f"{8 * int(width[1])} bits" if width[1] else f"{width[2]} lanes"
            done.setdefault(int(line), f"vectorised with {size}")
            loop = None
        elif _GAVE_UP.match(remark):
            loop = int(line)
            missed.setdefault(loop, "not vectorised")
        elif (reason := _REASON.match(remark)) and loop:
            why = "it calls a function" if reason[2] else reason[1].strip(" .")
            missed[loop] = f"not vectorised: {why.replace('no vectype for stmt', 'a dependence or a stride')}"
            loop = None
    return missed | done


def _is_scalar_and_innermost(lines: list[str]) -> bool:
    """`lines` start at a loop. Its body is what is indented further."""
    if not lines:
        return False
    depth = len(lines[0]) - len(lines[0].lstrip())
    end = next((i for i, line in enumerate(lines) if i and line[: depth + 1].strip()), len(lines))
    loop = "\n".join(lines[:end])
    vectors = re.search(r"\b(_mm\d*_|__m\d+|v\w+q_f\d+|Vec|Tile)|\b(load|store)\w*\s*[<(]", loop)
    return len(re.findall(r"\b(for|while)\s*\(", loop)) <= 1 and not vectors


def _place(lines: list[str], number: int, candidate: str) -> str:
    """The candidate's line of the same text, and of as many before it. A templated line has none."""
    text = lines[number - 1].strip() if number <= len(lines) else ""
    own = [index for index, line in enumerate(candidate.split("\n"), 1) if text and line.strip() == text]
    same = [index for index, line in enumerate(lines, 1) if line.strip() == text]
    if len(own) == len(same) > 0:
        return f"line {own[same.index(number)]}"
    return f"line {number} of the C++ source"
