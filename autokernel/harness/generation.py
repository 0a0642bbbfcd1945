"""Reads and steers the logits of a model that generates tokens, whatever loop and sampler it uses."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook

from autokernel.harness.compare import leaves

Steer = Callable[[int, torch.Tensor], object]  # may write to a step's logits before a token is chosen


class Step(NamedTuple):
    computed: torch.Tensor
    used: torch.Tensor  # after steering


def tokens_in(result: Any) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves(result).items() if _is_tokens(leaf)}


def _is_tokens(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64)


def next_logits(output: Any) -> torch.Tensor | None:
    """A view of the scores for the next token."""
    first = output[0] if isinstance(output, tuple | list) and output else output
    logits = first.get("logits") if isinstance(first, dict) else getattr(first, "logits", first)
    if not (isinstance(logits, torch.Tensor) and logits.is_floating_point() and logits.numel() > 1):
        return None
    return logits[:, -1] if logits.dim() == 3 else logits if logits.dim() < 3 else None


class Finished(NamedTuple):
    """One call of a submodule."""

    name: str
    took_tokens: bool
    logits_shape: torch.Size | None


@contextlib.contextmanager
def finished_modules(model: torch.nn.Module) -> Iterator[list[Finished]]:
    """The calls of submodules, in the order in which they return."""
    names = {id(module): name for name, module in model.named_modules() if name}
    finished: list[Finished] = []

    def note(module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if id(module) in names:
            logits, took_tokens = next_logits(output), any(map(_is_tokens, inputs))
            finished.append(
                Finished(names[id(module)], took_tokens, None if logits is None else logits.shape)
            )

    with register_module_forward_hook(note):
        yield finished


def step_module(finished: list[Finished], result: Any, calls: int) -> str | None:
    """The one that ends each step of a generation: the last to return of those that are called repeatedly.

    `finished` covers `calls` calls of the model. A layer that is merely reused is not fed tokens as often.
    """
    scored = [each for each in finished if each.logits_shape is not None]
    counts = Counter(each.name for each in scored)
    step = next((each.name for each in reversed(scored) if counts[each.name] > calls), None)
    shapes = {each.logits_shape for each in scored if each.name == step}
    fed = max(Counter(each.name for each in finished if each.took_tokens).values(), default=0)
    return step if step and len(shapes) == 1 and fed >= counts[step] and tokens_in(result) else None


@contextlib.contextmanager
def tapped(module: torch.nn.Module, steer: Steer | None = None) -> Iterator[list[Step]]:
    """Collects each step's logits in the host's memory.

    A hook would make a patch run the original code. This leaves its graphs as they are, and so
    misses the steps that Dynamo has inlined into a caller's graph: none, the first, or all.
    """
    steps: list[Step] = []
    compiled = module._compiled_call_impl
    real_call = compiled or module._call_impl

    @torch.compiler.disable
    def read(output: Any) -> None:
        if (logits := next_logits(output)) is not None:
            computed = logits.to("cpu", copy=True)
            if steer:
                steer(len(steps), logits)
            steps.append(Step(computed, logits.to("cpu", copy=True) if steer else computed))

    @torch.compiler.disable(recursive=False)
    def call(*args: Any, **kwargs: Any) -> Any:
        output = real_call(*args, **kwargs)
        read(output)
        return output

    module._compiled_call_impl = call
    try:
        yield steps
    finally:
        del module._compiled_call_impl
        if compiled:
            module._compiled_call_impl = compiled


def following(
    teacher: Sequence[torch.Tensor], hidden: int = 0, tokens: torch.Tensor | None = None, gap: float = 0
) -> Steer:
    """With another run's logits, any sampler takes that run's tokens.

    The `teacher` lacks its first `hidden` steps. There its `tokens`, as [step, row], win if they are no
    more than `gap` behind.
    """

    def steer(step: int, logits: torch.Tensor) -> None:
        if 0 <= step - hidden < len(teacher):
            if logits.shape == teacher[step - hidden].shape:
                logits.copy_(teacher[step - hidden])
        elif tokens is not None and step < len(tokens):
            for row, token in zip(torch.atleast_2d(logits), tokens[step].tolist(), strict=False):
                if 0 <= token < len(row) and row.max() - row[token] <= gap:
                    row[token] = row.max().nextafter(row.new_tensor(torch.inf))

    return steer


class Place(NamedTuple):
    """Where a greedy generation's result holds its tokens."""

    leaf: str
    start: int

    def read(self, result: Any) -> torch.Tensor | None:
        tokens = tokens_in(result).get(self.leaf)
        return None if tokens is None else torch.atleast_2d(tokens)[:, self.start :].T


def place_of_tokens(result: Any, logits: torch.Tensor) -> Place | None:
    chosen = logits.argmax(-1).reshape(len(logits), -1).T
    for leaf, tokens in tokens_in(result).items():
        tokens = torch.atleast_2d(tokens).cpu()
        for start in reversed(range(tokens.shape[1] - len(logits) + 1)):
            if torch.equal(tokens[:, start : start + len(logits)].long(), chosen):
                return Place(leaf, start)
    return None


def first_difference(result: Any, expected: dict[str, torch.Tensor]) -> str | None:
    """The earliest token of `result` that is not the expected one."""
    for name, tokens in tokens_in(result).items():
        wanted = expected.get(name)
        if wanted is None or wanted.dim() != tokens.dim():
            continue
        common = tuple(slice(min(sizes)) for sizes in zip(tokens.shape, wanted.shape, strict=True))
        places = (tokens.cpu()[common] != wanted[common]).nonzero().tolist()
        if places:
            at = min(places, key=lambda place: place[::-1])
            return f"the token at {at} is {tokens[tuple(at)]}, and {wanted[tuple(at)]} in eager"
    return None
