"""Moves weights between the rounds of a race.

Which cache sets a weight competes for depends on its physical pages. For one that about fits a cache, that
changes a kernel's time by a tenth, and stays so for as long as the weight lies there.
"""

import torch

from autokernel.runtime.memory import block

_LARGEST_BYTES = 8 << 20  # a larger tensor has enough pages for their luck to even out
_MOST_BYTES = 256 << 20


class MovingWeights:
    def __init__(self, reference: torch.nn.Module, candidate: torch.nn.Module) -> None:
        """What only the candidate has stays: it may be scratch memory that other tensors are views of."""
        known = dict(_named_tensors(reference))
        tensors = [*known.values(), *(each for name, each in _named_tensors(candidate) if name in known)]
        self._tensors = [
            each for each in tensors if each.layout == torch.strided and 0 < each.nbytes <= _LARGEST_BYTES
        ]
        # Held, so that the allocator cannot hand the same pages back, and so that a kept pointer stays good.
        self._left: list[torch.Tensor] = []
        self._moves_left = _MOST_BYTES // max(1, sum(each.nbytes for each in self._tensors))

    def move(self) -> bool:
        if not (self._tensors and self._moves_left):
            return False
        self._moves_left -= 1
        for tensor in self._tensors:
            self._left.append(tensor.data)
            tensor.data = block(tensor.data).clone().as_strided(tensor.shape, tensor.stride())
        return True


def _named_tensors(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]
