"""Pickles a gate so that it loads anywhere: patched where its folder can be imported, or else with a warning.

The pickle names only the standard library, since it must not fail where the folder is missing.
"""

import operator
import pydoc
import warnings
from typing import Any


class _AtLoad:
    """Stands for the result of a call that is made when the pickle is loaded."""

    def __init__(self, *function_and_arguments: Any) -> None:
        self._call = function_and_arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, self._call


def reduce_gate(package: str, forward: Any, *others: Any) -> tuple[Any, ...]:
    """Loads as what the package's `_unpickle` makes of `(forward, *others)`, or else as `forward`."""
    folder = _AtLoad(pydoc.locate, package)  # None if there is no such module
    message = f"{package} cannot be imported, so the loaded model runs the original code"
    warn = _AtLoad(getattr, folder, "_stay_quiet", warnings.warn)
    make = _AtLoad(getattr, folder, "_unpickle", operator.itemgetter(0))
    return operator.getitem, ((_AtLoad(make, (forward, *others)), _AtLoad(warn, message)), 0)
