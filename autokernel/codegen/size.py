"""Sizes that are known only when a kernel runs: polynomials in named sizes, and their quotients."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from autokernel.core.errors import UnsupportedError


class Atom(NamedTuple):
    """A named size, which is at least 1, or a quotient, which is at least 0."""

    python: str
    cpp: str
    example: int


_language = ContextVar("language", default="cpp")
Monomial = tuple[Atom, ...]
Polynomial = Mapping[Monomial, int]


class Size(int):
    """Arithmetic and equality are exact. Order is that of the example, and so fit only for guesses.

    Use `surely_less` where a result depends on it. `str` gives C++ or, `in_python`, Python.
    `repr` gives what a Buffer takes.
    """

    terms: Polynomial

    def __new__(cls, terms: Polynomial) -> Self:
        size = super().__new__(
            cls, sum(c * math.prod(a.example for a in atoms) for atoms, c in terms.items())
        )
        size.terms = terms
        return size

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return _collected([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        pairs = ((one, two) for one in self.terms.items() for two in _terms(other).items())
        return _collected((tuple(sorted(a + b)), c * d) for (a, c), (b, d) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _floordiv(other, self)

    def __mod__(self, other: int) -> int:
        return self - _floordiv(self, other) * other

    def __rmod__(self, other: int) -> int:
        return other - _floordiv(other, self) * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return _bracketed(_text(self, _language.get()))

    def __format__(self, _: str) -> str:
        return str(self)

    def __repr__(self) -> str:
        return repr(_text(self, "python"))


@contextlib.contextmanager
def in_python() -> Iterator[None]:
    before = _language.set("python")
    try:
        yield
    finally:
        _language.reset(before)


def names_used(code: str) -> list[str]:
    """The named sizes in printed code."""
    return sorted(set(re.findall(r"\bn\d+\b", code)))


def varies(*sizes: int) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


def named(name: str, example: int) -> int:
    return Size({(Atom(name, name, example),): 1})


def surely_less(first: int, second: int) -> bool:
    """Whether first < second for all sizes. False where that is not plain to see."""
    if not (isinstance(first, Size) or isinstance(second, Size)):
        return first < second
    # With each name replaced by one more than itself, all atoms range from 0.
    shifted = sum(
        c * math.prod(Size({(atom,): 1}) + atom.python.isidentifier() for atom in atoms)
        for atoms, c in _terms(second - first - 1).items()
    )
    return all(c >= 0 for c in _terms(shifted).values())


def divide(size: int, divisor: int) -> tuple[int, int]:
    """size = quotient * divisor + rest, by long division. The rest may be negative, or large."""
    if not (isinstance(size, Size) or isinstance(divisor, Size)):
        return divmod(size, divisor)
    lead, lead_factor = next(_ordered(divisor))
    quotient = rest = 0
    while size:
        atoms, factor = next(_ordered(size))
        if Counter(lead) <= Counter(atoms) and factor // lead_factor:
            part = _collected([(tuple((Counter(atoms) - Counter(lead)).elements()), factor // lead_factor)])
            quotient, size = quotient + part, size - part * divisor
        else:
            part = _collected([(atoms, factor)])
            rest, size = rest + part, size - part
    return quotient, rest


def common_factor(first: int, second: int) -> int:
    """The greatest common divisor of plain numbers. Of sizes, one that is easy to find."""
    if isinstance(first, Size) or isinstance(second, Size):
        for factor, multiple in ((first, second), (second, first)):
            if factor and not divide(multiple, factor)[1]:
                return factor if factor > 0 else -factor
    return math.gcd(*_terms(first).values(), *_terms(second).values())


def _terms(size: int) -> Polynomial:
    return size.terms if isinstance(size, Size) else {(): size} if size else {}


def _collected(terms: Iterable[tuple[Monomial, int]]) -> int:
    total: Counter[Monomial] = Counter()
    for atoms, factor in terms:
        total[atoms] += factor
    kept = {atoms: factor for atoms, factor in total.items() if factor}
    return Size(kept) if any(kept) else kept.get((), 0)


def _ordered(size: int) -> Iterator[tuple[Monomial, int]]:
    return iter(sorted(_terms(size).items(), key=lambda term: (-len(term[0]), term[0])))


def _floordiv(size: int, divisor: int) -> int:
    quotient, rest = divide(size, divisor)
    if surely_less(-1, rest) and surely_less(rest, divisor):
        return quotient
    if not surely_less(-1, rest):  # or the atom could be negative
        return (
            quotient - _floordiv(divisor - 1 - rest, divisor)
            if surely_less(rest, 1)
            else _refuse(size, divisor)
        )
    python, cpp = (
        f"({_bracketed(_text(rest, language))} {operator} {_bracketed(_text(divisor, language))})"
        for language, operator in (("python", "//"), ("cpp", "/"))
    )
    return quotient + Size({(Atom(python, cpp, int(rest) // int(divisor)),): 1})


def _refuse(size: int, divisor: int) -> int:
    raise UnsupportedError(f"the generator does not support the size {size!r} divided by {divisor!r}")


def _text(size: int, language: str) -> str:
    parts = (
        " * ".join([*([str(c)] if c != 1 or not atoms else []), *(getattr(atom, language) for atom in atoms)])
        for atoms, c in _ordered(size)
    )
    return " + ".join(parts).replace("+ -", "- ") or "0"


def _bracketed(text: str) -> str:
    return text if text.isalnum() else f"({text})"
