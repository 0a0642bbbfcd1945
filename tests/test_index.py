import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from autokernel.codegen import index
from autokernel.codegen.expr import var
from autokernel.codegen.rewrite import Lanes

A, B, C = VARIABLES = var(3), var(4), var(6)
POINTS = [
    dict(zip(VARIABLES, point, strict=True)) for point in itertools.product(range(3), range(4), range(6))
]
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24])
FACTORS = st.sampled_from([-4, -1, 1, 2, 3, 4, 6, 12, 24])

FORMULAS = st.recursive(
    st.sampled_from(VARIABLES),
    lambda inner: st.one_of(
        st.tuples(st.just("sum"), inner, FACTORS, inner, FACTORS, st.integers(-9, 9)),
        st.tuples(st.sampled_from(["//", "%"]), inner, DIVISORS),
        st.tuples(st.just("digits"), inner, DIVISORS, DIVISORS),
    ),
    max_leaves=6,
)


def build(formula):
    match formula:
        case ("sum", left, a, right, b, constant):
            return index.dot([build(left), build(right)], [a, b], constant)
        case ("//", inner, divisor):
            return index.floordiv(build(inner), divisor)
        case ("%", inner, divisor):
            return index.mod(build(inner), divisor)
        case ("digits", inner, high, low):
            return index.dot(index.unflatten(build(inner), [high, low]), [low, 1])
    return formula


def meaning(formula, point):
    match formula:
        case ("sum", left, a, right, b, constant):
            return meaning(left, point) * a + meaning(right, point) * b + constant
        case ("//", inner, divisor):
            return meaning(inner, point) // divisor
        case ("%", inner, divisor):
            return meaning(inner, point) % divisor
        case ("digits", inner, high, low):
            return meaning(inner, point) % (high * low)
    return point[formula]


def evaluate(expr, point, settle=lambda sizes: sizes):
    """`settle` gives the numbers for sizes that vary."""
    args = [evaluate(arg, point, settle) for arg in expr.args]
    match expr.op:
        case "affine":
            factors, constant = settle(expr.attr)
            return sum(a * c for a, c in zip(args, factors, strict=True)) + constant
        case "floordiv" | "mod":
            assert args[0] >= 0, "C would round this the other way"
            return divmod(args[0], settle(expr.attr))[expr.op == "mod"]
        case "below":
            return args[0] < 0
        case "const":
            return expr.attr
    return point[expr]


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(FORMULAS, st.integers(-5, 30))
def test_simplifying_keeps_values_bounds_and_conditions(formula, limit):
    expr = build(formula)
    low, high = index.bounds(expr)
    condition = index.below(expr, limit)
    for point in POINTS:
        value = meaning(formula, point)
        assert low <= evaluate(expr, point) == value <= high
        assert evaluate(condition, point) == (value < limit)


def test_a_reshape_and_its_inverse_cancel():
    flat = var(2 * 12 * 64)
    assert index.dot(index.unflatten(flat, [2, 12, 64]), [768, 64, 1]) is flat


def test_a_vector_is_contiguous_only_if_it_cannot_cross_a_row():
    column = var(960)
    for width, stride in ((32, 1), (24, None)):
        address = index.dot(index.unflatten(column, [960 // width, width]), [1000, 1])
        assert Lanes(column).stride(address) == stride
