"""Integer arithmetic on loop variables, simplified by their ranges, so that views cost nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence

from autokernel.codegen.expr import Expr, const, make, walk
from autokernel.codegen.size import common_factor, divide, surely_less
from autokernel.core.errors import UnsupportedError
from autokernel.runtime.memory import strides_of
from autokernel.runtime.program import Buffer

Terms = list[tuple[Expr, int]]
INDEX_OPS = frozenset({"var", "affine", "floordiv", "mod", "checked"})


def terms_of(index: Expr) -> tuple[Terms, int]:
    """The (atom, coefficient) pairs and the constant of an index."""
    if index.op == "affine":
        coefficients, constant = index.attr
        return list(zip(index.args, coefficients, strict=True)), constant
    return [(index, 1)], 0


def affine(terms: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    coefficients: Counter[Expr] = Counter()
    for index, factor in terms:
        inner, offset = terms_of(index)
        constant += offset * factor
        for atom, coefficient in inner:
            coefficients[atom] += coefficient * factor
    kept = {atom: c for atom, c in coefficients.items() if c and not (atom.op == "var" and atom.attr == 1)}
    if joined := _join_digits(kept):
        return affine(joined, constant)
    ordered = sorted(kept.items(), key=lambda term: (-abs(term[1]), term[0].serial))
    if constant == 0 and [c for _, c in ordered] == [1]:
        return ordered[0][0]
    return make(
        "affine", "int", *(atom for atom, _ in ordered), attr=(tuple(c for _, c in ordered), constant)
    )


def literal(value: int) -> Expr:
    return affine([], value)


def shift(index: Expr, offset: int) -> Expr:
    return affine([(index, 1)], offset)


def dot(indices: Sequence[Expr], strides: Sequence[int], offset: int = 0) -> Expr:
    return affine(zip(indices, strides, strict=True), offset)


def bounds(index: Expr) -> tuple[int, int]:
    """The least and the greatest value, or wider."""
    if index.op == "affine":
        terms, constant = terms_of(index)
        # A coefficient that varies is a stride or its negative, and so keeps its sign.
        ends = [[end * c for end in bounds(atom)][:: 1 if c > 0 else -1] for atom, c in terms]
        return constant + sum(low for low, _ in ends), constant + sum(high for _, high in ends)
    if index.op == "floordiv":
        low, high = bounds(index.args[0])
        return low // index.attr, high // index.attr
    return 0, index.attr - 1


def floordiv(index: Expr, divisor: int) -> Expr:
    whole, rest = _divide(index, divisor)
    if surely_less(bounds(rest)[1], divisor):
        return whole
    if split := _split_low_digits(rest, divisor):
        unit, high, _ = split
        quotient = floordiv(high, divisor // unit)
    elif rest.op == "floordiv":
        quotient = floordiv(rest.args[0], rest.attr * divisor)
    elif rest.op == "mod" and rest.attr % divisor == 0:
        quotient = mod(floordiv(rest.args[0], divisor), rest.attr // divisor)
    else:
        quotient = make("floordiv", "int", rest, attr=divisor)
    return affine([(whole, 1), (quotient, 1)])


def mod(index: Expr, divisor: int) -> Expr:
    _, rest = _divide(index, divisor)
    if surely_less(bounds(rest)[1], divisor):
        return rest
    if split := _split_low_digits(rest, divisor):
        unit, high, low = split
        return affine([(mod(high, divisor // unit), unit), (low, 1)])
    if rest.op == "mod" and rest.attr % divisor == 0:
        return mod(rest.args[0], divisor)
    return make("mod", "int", rest, attr=divisor)


def below(index: Expr, limit: int) -> Expr:
    """The condition index < limit, without the low digits that cannot change it."""
    index = shift(index, -limit)
    low, high = bounds(index)
    if surely_less(high, 0) or surely_less(-1, low):
        return const(surely_less(high, 0), "bool")
    if split := _split_low_digits(index, 0):
        return below(split[1], 0)
    return make("below", "bool", index)


def checked(value: Expr, size: int) -> Expr:
    """An index that comes from data, and is an error outside [0, size)."""
    return make("checked", "int", value, attr=size)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those that the runtime gives a buffer which declares none."""
    return strides_of(Buffer(shape))


def unflatten(address: Expr, shape: Sequence[int], strides: Sequence[int] | None = None) -> list[Expr]:
    """The coordinates of an element of a dense tensor."""
    strides = contiguous_strides(shape) if strides is None else strides
    return [
        mod(floordiv(address, stride), size) if size > 1 else literal(0)
        for size, stride in zip(shape, strides, strict=True)
    ]


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a block of memory, each in a place of its own."""
    filled = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != filled:
            return False
        filled *= size
    return True


def stride_along(index: Expr, variable: Expr) -> int | None:
    """How far `index` moves per step of `variable`, if that is constant."""
    terms, _ = terms_of(index)
    if any(variable in atom.free and atom is not variable for atom, _ in terms):
        return None
    return dict(terms).get(variable, 0)


def divisors(expr: Expr, variable: Expr) -> set[int]:
    """The factors of its extent by which `expr` divides `variable`."""
    divisions = (part for part in walk(expr) if part.op in ("floordiv", "mod") and part.args[0] is variable)
    return {part.attr for part in divisions if variable.attr % part.attr == 0}


def _divide(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """index = whole * divisor + rest. The rest is never negative, so C's division is right for it."""
    terms, constant = terms_of(index)
    rest = affine([term for term in terms if divide(term[1], divisor)[1]], constant)
    periods = _periods(bounds(rest)[0], divisor)
    whole = affine([(atom, c // divisor) for atom, c in terms if not divide(c, divisor)[1]], periods)
    return whole, shift(rest, -periods * divisor)


def _periods(low: int, divisor: int) -> int:
    """How many divisors can be taken from `low` so that something is left, or nothing."""
    quotient = divide(low, divisor)[0]
    for periods in (quotient, quotient - 1, 0, low):
        if surely_less(-1, low - periods * divisor):
            return periods
    raise UnsupportedError(f"the generator cannot tell the sign of the size {low!r}")


def _split_low_digits(index: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """index = unit * high + low, with 0 <= low < unit and a unit over 1 that divides `divisor`."""
    for unit in sorted(
        {common_factor(c, divisor) for _, c in terms_of(index)[0]} - {1, divisor}, reverse=True
    ):
        high, low = _divide(index, unit)
        if surely_less(bounds(low)[1], unit):
            return unit, high, low
    return None


def _join_digits(coefficients: dict[Expr, int]) -> Terms | None:
    """Rewrites one pair (x // m) * m + x % m as x, also where x // m is taken modulo something."""
    for atom, coefficient in coefficients.items():
        if atom.op != "mod":
            continue
        whole, modulus = atom.args[0], atom.attr
        quotient = floordiv(whole, modulus)
        for other, other_coefficient in coefficients.items():
            if other_coefficient != coefficient * modulus:
                continue
            if other is quotient:
                joined = whole
            elif other.op == "mod" and other.args[0] is quotient:
                joined = make("mod", "int", whole, attr=modulus * other.attr)
            else:
                continue
            rest = [term for term in coefficients.items() if term[0] not in (atom, other)]
            return [*rest, (joined, coefficient)]
    return None
