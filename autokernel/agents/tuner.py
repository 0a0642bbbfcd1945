"""Other values for the constants that a candidate declares. Its code is parsed, and never run."""

import ast
import itertools
import random
from collections.abc import Mapping

from autokernel.core.syntax import parse_or_error

Tunables = Mapping[str, tuple[int, ...]]  # the value that the source has, then the others
Setting = tuple[int, ...]  # in the order of the tunables

_RANDOM_TRIALS = 3
_ASKS = 12  # Optuna repeats itself in small spaces
_SWEEP_LIMIT = 4096


def tunables_of(source: str) -> dict[str, tuple[int, ...]] | None:
    """What `TUNABLE = {"NAME": [values]}` lists. Names and values that cannot work are left out."""
    assigned = _assignments(source)
    declared = _literal(assigned.get("TUNABLE"))
    tunables = {}
    for name, values in declared.items() if isinstance(declared, dict) else ():
        own = _literal(assigned.get(name))
        if type(own) is int and isinstance(values, list | tuple):
            tunables[name] = tuple(dict.fromkeys([own, *(value for value in values if type(value) is int)]))
    return {name: values for name, values in tunables.items() if len(values) > 1} or None


def with_setting(source: str, setting: Mapping[str, int]) -> str:
    """The source with only those values changed."""
    assigned = _assignments(source)
    lines = source.encode().splitlines(keepends=True)  # columns count bytes
    starts = [len(_mark(source)), *itertools.accumulate(map(len, lines))]
    text = source.encode()
    for name in sorted(setting, key=lambda name: (assigned[name].lineno, assigned[name].col_offset))[::-1]:
        node = assigned[name]
        assert node.end_lineno is not None and node.end_col_offset is not None
        start, end = (
            starts[node.lineno - 1] + node.col_offset,
            starts[node.end_lineno - 1] + node.end_col_offset,
        )
        text = text[:start] + str(setting[name]).encode() + text[end:]
    return text.decode()


def next_setting(tunables: Tunables, tried: Mapping[Setting, float | None], seed: int) -> Setting | None:
    """One that is not in `tried`, which holds speedups, 0 for a rejection and None for one still open."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ladders = {name: sorted(values) for name, values in tunables.items()}
    space: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.IntDistribution(0, len(ladder) - 1) for name, ladder in ladders.items()
    }
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for setting, speedup in tried.items():
        if speedup is not None:
            rungs = {name: ladders[name].index(value) for name, value in zip(ladders, setting, strict=True)}
            study.add_trial(optuna.trial.create_trial(params=rungs, distributions=space, value=speedup))
    for _ in range(_ASKS):
        rungs = study.ask(space).params
        if (setting := tuple(ladder[rungs[name]] for name, ladder in ladders.items())) not in tried:
            return setting
    every = itertools.islice(itertools.product(*tunables.values()), _SWEEP_LIMIT)
    untried = [setting for setting in every if setting not in tried]
    return random.Random(seed).choice(untried) if untried else None


def _mark(source: str) -> bytes:
    return "\ufeff".encode() if source.startswith("\ufeff") else b""


def _assignments(source: str) -> dict[str, ast.expr]:
    """The value of each module-level name, by its last assignment."""
    tree = parse_or_error(source)
    if isinstance(tree, Exception):
        return {}
    assigned = {}
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=value):
                assigned[name] = value
            case ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value):
                assigned[name] = value
    return assigned


def _literal(node: ast.expr | None) -> object:
    try:
        return node and ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return None
