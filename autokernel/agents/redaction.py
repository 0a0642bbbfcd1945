"""Keeps the values of the user's tensors out of prompts. A rejection's reason is the only way in."""

import math
import re

_HIDDEN = "<value>"
_WORST = re.compile(
    r"\bis (?P<got>[-+.\w]+) and should be (?P<wanted>[-+.\w]*\w)"
    r"( \(off by (?P<off>[-+.\w]+); rounding explains (?P<allowed>[-+.\w]+)\))?"
)
_PRINTED = re.compile(r"\b(tensor|array)\(\s*[-\[\d][^)]*\)?")
_PLAIN_OUTPUT = re.compile(r"(output\S*) is [-\d'\"].*, but the reference gives .*")
_INTEGER = re.compile(r"(\bindex |\], is )-?\d+\b(?![.e])")
_DECIMAL = re.compile(r"(?<![\w.])(\d+\.\d*|\.\d+|\d+(?=e[-+]?\d))(e[-+]?\d+)?(?![\d.]\d)")
_FOLDERS = re.compile(r"(?<![\w./)\]])(/[^/\s\"':]+)+/(?=[\w.-])")
_MOST_DIGITS = 2


def without_values(reason: str, code: str = "") -> str:
    """Where and how badly a result is wrong stays. So do the constants that `code` holds anyway."""

    def decimal(number: re.Match[str]) -> str:
        short = len(number[1].replace(".", "").strip("0")) <= _MOST_DIGITS
        return number[0] if short or number[0] in code else _HIDDEN

    text = _WORST.sub(_how_wrong, reason)
    text = _PLAIN_OUTPUT.sub(r"\1 differs from the reference's", text)
    text = _INTEGER.sub(rf"\1{_HIDDEN}", _PRINTED.sub(rf"\1({_HIDDEN})", text))
    return _FOLDERS.sub("", _DECIMAL.sub(decimal, text))


def _how_wrong(worst: re.Match[str]) -> str:
    try:
        got, wanted = float(worst["got"]), float(worst["wanted"])
        excess = float(worst["off"]) / float(worst["allowed"]) if worst["off"] else None
    except (ValueError, ZeroDivisionError):
        return "is wrong"
    if not math.isfinite(got - wanted):
        kinds = ["finite" if math.isfinite(value) else str(value) for value in (got, wanted)]
        return f"is {kinds[0]} where the reference is {kinds[1]}"
    kind = "is zero" if got == 0 else "has the wrong sign" if got * wanted < 0 else "is wrong"
    return kind if excess is None else f"{kind} (its error is {excess:.2g} times the tolerance)"
