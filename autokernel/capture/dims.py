"""Reads a file's DYNAMIC_DIMS."""

from collections.abc import Sequence

from autokernel.capture.model_file import ModelFile
from autokernel.core.errors import SetupError

Dims = dict[int, dict[int, str]]  # by input and axis: the name of a size, or a formula over such names


def declared_dims(file: ModelFile, shapes: Sequence[Sequence[int] | None]) -> Dims:
    """With inputs and axes counted from the first. `shapes` has None for an input that is no tensor."""
    dims: Dims = {}
    try:
        for index, axes in file.dynamic_dims.items():
            position = range(len(shapes))[index]
            for axis, name in axes.items():
                dims.setdefault(position, {})[range(len(shapes[position] or ()))[axis]] = str(name)
    except (LookupError, TypeError, AttributeError) as error:
        raise SetupError(
            f"{file.path}: DYNAMIC_DIMS = {file.dynamic_dims!r} does not fit the tensors of get_inputs(). "
            'Write it as {input_index: {axis: "name"}}.'
        ) from error
    return dims
