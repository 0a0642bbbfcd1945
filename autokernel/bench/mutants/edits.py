"""One-line edits of a generated kernel, of five kinds."""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from autokernel.core.evaluation import Backend

KINDS = ("index", "mask", "constant", "operator", "accumulator")
_FLOAT = r"(?<![\w.])(\d+\.\d+(?:e-?\d+)?|\d+e-\d+)"
_HALF_VECTOR = "_Float16 __attribute__((vector_size(sizeof(Vec) / 2)))"
_KERNEL_TEXT = {"cpp": ("using namespace ak;", '"""'), "triton": ("@triton.jit", "class ModelNew")}


class Rule(NamedTuple):
    kind: str
    pattern: str
    replacement: str | Callable[[re.Match[str]], str]
    lines: str = ""  # a pattern that the line must hold


class Mutant(NamedTuple):
    kind: str
    before: str
    after: str
    source: str


def _step(by: int) -> Callable[[re.Match[str]], str]:
    return lambda match: str(int(match[0]) + by)


def _swaps(lines: str, *pairs: tuple[str, str]) -> list[Rule]:
    return [Rule("operator", re.escape(old), new, lines) for old, new in pairs]


_ARITHMETIC = (" + ", " - "), (" - ", " + "), (" * ", " + "), (" / ", " * ")
_CONSTANTS = [
    Rule("constant", _FLOAT, lambda match: repr(float(match[0]) * 1.01 or 0.01)),
    Rule("constant", _FLOAT, lambda match: repr(float(match[0]) * 2 or 1.0)),
    Rule("constant", _FLOAT, "0.0"),
]
_RULES = {
    "cpp": [
        *_CONSTANTS,
        Rule("constant", r"-INF", "0.0f"),
        *(Rule("index", r"(?<![\w.])\d+\b", _step(by), r"const Index \w+ = ") for by in (-1, 1)),
        Rule("index", r" / (?=\d)", " % ", "const Index"),
        Rule("index", r" % (?=\d)", " / ", "const Index"),
        Rule("index", r"(?:load|store)\(\w+ \+ \w+", r"\g<0> + 1"),
        Rule("mask", r"(?<=, )(lanes|n\d+)(?=\))", "Index(sizeof(Vec) / 4)", r"\b(load|store)\("),
        Rule("mask", r"(?<=, )(lanes|n\d+)(?=\))", r"\1 - 1", r"\b(load|store)\("),
        *(Rule("mask", r"(?<=[( ])\d+(?=\)?, \[)", _step(by)) for by in (-1, 1)),
        *_swaps(r"const (Vec|float) v\d+ = (?!load|.*\[)", *_ARITHMETIC),
        *_swaps(
            "", ("<Max>", "<Sum>"), ("<Sum>", "<Max>"), ("ak::exp(", "ak::erf("), ("ak::erf(", "ak::tanh(")
        ),
        Rule("accumulator", r"= reduce<", "= (float)(_Float16)reduce<", "const float"),
        Rule(
            "accumulator",
            r"\b(result|product)\b",
            rf"__builtin_convertvector(__builtin_convertvector(\1, {_HALF_VECTOR}), Vec)",
            r"const Vec v|store\(",
        ),
    ],
    "triton": [
        *_CONSTANTS,
        Rule("constant", r'float\("-inf"\)', "0.0"),
        *(Rule("index", r"(?<=[*%/] )\d+\b(?![.e])", _step(by)) for by in (-1, 1)),
        Rule("index", r" // ", " % "),
        Rule("index", r"tl\.(?:load|store)\(\w+", r"\g<0> + 1"),
        Rule("mask", r" < (?=\w)", " <= "),
        Rule("mask", r"(?<= < )\d+\b", _step(-1)),
        Rule("mask", r"\w+_in & | & \w+_in", ""),
        Rule("mask", r"tl\.where\(\w+_in,", "tl.where(True,"),
        Rule("mask", r"(?<=_in, )0\)", "1)"),
        *_swaps(r"^(?!.*tl\.(load|store|arange|program_id))", *_ARITHMETIC),
        *_swaps("", ("tl.max(", "tl.min("), ("tl.sum(", "tl.max("), ("tl.maximum(", "tl.minimum(")),
        *_swaps("", ("tl.exp(", "tl.exp2("), ("tl.rsqrt(", "tl.sqrt("), (" == ", " != ")),
        Rule("accumulator", r"tl\.float32", "tl.float16", r"tl\.(zeros|full|load)\("),
        *(
            Rule("accumulator", r"tl\.sum\((\w+)", rf"tl.sum(\1.to(tl.{to})")
            for to in ("float16", "bfloat16")
        ),
        Rule("accumulator", r"tl\.dot\(.*\)$", r"\g<0>.to(tl.bfloat16).to(tl.float32)"),
    ],
}


def mutants_of(source: str, backend: Backend, seed: str) -> Iterator[Mutant]:
    """Every distinct mutant, shuffled, with the kinds in turn."""
    lines = source.split("\n")
    opening, closing = _KERNEL_TEXT[backend]
    start = next(number for number, line in enumerate(lines) if line.startswith(opening))
    end = next(number for number, line in enumerate(lines) if number > start and line.startswith(closing))
    by_kind: dict[str, list[Mutant]] = {kind: [] for kind in KINDS}
    seen = {source}
    for number, rule in itertools.product(range(start, end), _RULES[backend]):
        line = lines[number]
        for match in re.finditer(rule.pattern, line) if re.search(rule.lines, line) else ():
            new = rule.replacement(match) if callable(rule.replacement) else match.expand(rule.replacement)
            edited = line[: match.start()] + new + line[match.end() :]
            if (text := "\n".join([*lines[:number], edited, *lines[number + 1 :]])) not in seen:
                seen.add(text)
                by_kind[rule.kind].append(Mutant(rule.kind, line.strip(), edited.strip(), text))
    draw = random.Random(seed)
    piles = [draw.sample(pile, len(pile)) for pile in draw.sample(list(by_kind.values()), len(KINDS))]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*piles)))
