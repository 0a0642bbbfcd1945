"""Replays a program's launches as one CUDA graph, and keeps it looking like a plain call."""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from . import memory, recorder
from .miss import MissWarning
from .tf32 import Tf32, tf32_allowed

Launcher = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]

_SMALL_BYTES = 1 << 20


class _Recording(NamedTuple):
    replay: Callable[[], None]
    addresses: dict[int, int]  # of the inputs that it uses where they lie
    results: "_Results"
    precision: Tf32


class Replayer:
    """For one set of weights and sizes. A graph reads fixed addresses, so an input is copied to its own.

    A large input, or one that is written to, such as a key-value cache, is used where it lies until it moves.
    """

    def __init__(self, device: torch.device, written: Collection[int], constants: Iterable[object]) -> None:
        self._recorder, self._written = recorder.recorder_of(device), written
        self._constants = {_storage(value) for value in constants if isinstance(value, torch.Tensor)}
        self._copies: dict[int, torch.Tensor] = {}
        self._recording: _Recording | None = None
        self._given_up = False
        self._graph_bytes = 0

    @property
    def held_bytes(self) -> int:
        return self._graph_bytes + sum(copy.untyped_storage().nbytes() for copy in self._copies.values())

    def __call__(self, launch: Launcher, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._given_up:
            return launch(inputs)
        with self._recorder.turn():
            recording = self._recording
            known = recording.addresses if recording else {}
            moved = [place for place, address in known.items() if inputs[place].data_ptr() != address]
            if recording is None or moved or recording.precision != tf32_allowed():
                return self._record(launch, inputs, moved)
            self._copy_in(inputs)
            recording.replay()
            self._copy_out(inputs)
            return recording.results.fresh()

    def _record(
        self, launch: Launcher, inputs: Sequence[torch.Tensor], moved: Collection[int]
    ) -> Sequence[torch.Tensor]:
        """This call runs plainly, which also builds the kernels and warms the libraries for the recording."""
        tensors = {place: value for place, value in enumerate(inputs) if not isinstance(value, int)}
        for place, value in tensors.items():
            is_small = value.nbytes < _SMALL_BYTES and place not in self._written
            if place not in self._copies and (is_small or place in moved):
                with torch.inference_mode(False):  # or only calls in inference mode could write to it
                    self._copies[place] = value.new_empty_strided(value.shape, value.stride())
        fixed = [self._copies.get(place, value) for place, value in enumerate(inputs)]
        self._copy_in(inputs)
        results = launch(fixed)
        self._copy_out(inputs)
        given = (_storage(fixed[place]) for place in tensors)
        if not self._constants.union(given).isdisjoint(map(_storage, results)):
            results = self._as_views_of_inputs(results, inputs)
            self._give_up()  # a copy of such a result would not be a view
            return results
        try:
            replay, filled, taken = self._recorder.record(lambda: launch(fixed))
        except RuntimeError as error:
            warnings.warn(f"a program runs without its CUDA graph: {error}", MissWarning, stacklevel=2)
            self._give_up()
        else:
            addresses = {place: v.data_ptr() for place, v in tensors.items() if place not in self._copies}
            self._recording = _Recording(replay, addresses, _Results(filled), tf32_allowed())
            self._graph_bytes += taken
        return results

    def _as_views_of_inputs(self, results: Sequence[torch.Tensor], inputs: Sequence[Any]) -> list[Any]:
        originals = {_storage(copy): inputs[place] for place, copy in self._copies.items()}
        return [
            _view_like(result, memory.block(originals[_storage(result)]))
            if _storage(result) in originals
            else result
            for result in results
        ]

    def _give_up(self) -> None:
        self._given_up, self._recording, self._copies, self._graph_bytes = True, None, {}, 0

    def _copy_in(self, inputs: Sequence[torch.Tensor]) -> None:
        for place, copy in self._copies.items():
            if copy.is_contiguous():
                copy.copy_(inputs[place])
            else:  # its elements may overlap
                memory.block(copy).copy_(memory.block(inputs[place]))

    def _copy_out(self, inputs: Sequence[torch.Tensor]) -> None:
        for place in self._written:
            if place in self._copies:
                inputs[place].copy_(self._copies[place])


class _Results:
    """What a graph writes. The next replay overwrites it, so callers get copies, which alias as these do."""

    def __init__(self, results: Sequence[torch.Tensor]) -> None:
        self._results = [(result, _storage(result)) for result in results]
        self._bytes = {
            storage: result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage())
            for result, storage in self._results
        }

    def fresh(self) -> list[torch.Tensor]:
        copies = {storage: whole.clone() for storage, whole in self._bytes.items()}
        return [_view_like(result, copies[storage]) for result, storage in self._results]


def _view_like(model: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """Lies in `block` as `model` lies in its storage."""
    start = int(block.storage_offset()) * block.element_size() // model.element_size()
    return model.new_empty(0).set_(
        block.untyped_storage(), start + int(model.storage_offset()), model.shape, model.stride()
    )


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
