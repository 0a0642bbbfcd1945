"""What a candidate has to compute."""

from pathlib import Path

from autokernel.core.graph import TensorSpec
from autokernel.core.record import Record


class StoredTensor(Record):
    """A real tensor: the entry "tensor" of the safetensors file `file`, to be laid out as `spec`."""

    file: str  # relative to the problem's folder; named by content
    spec: TensorSpec
    valid_range: tuple[int, int] | None = None  # inclusive, for indices
    is_mask: bool = False  # other values than the ones it holds would mean nothing


class Problem(Record):
    """A KernelBench file and, for a region, the tensors that it met in the model."""

    folder: Path
    file: str
    inputs: tuple[StoredTensor, ...] | None = None
    state: dict[str, StoredTensor] | None = None
    # The bytes of weights that one call of the whole model reads. Timing keeps weights as cold as that.
    working_set_bytes: int = 0
    device: str | None = None  # None: a GPU if there is one and the candidate is for one

    @property
    def path(self) -> Path:
        return self.folder / self.file
