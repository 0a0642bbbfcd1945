"""What the harness found out about a whole model."""

from collections.abc import Mapping

from pydantic import Field

from autokernel.core.record import Record


class TokenSpeed(Record):
    first_token_ms: float  # from the call of the model to the first step's logits
    tokens_per_s: float  # after those, over all rows of the batch


class RaceResult(Record):
    """The patched model against every baseline, interleaved in one fresh process."""

    samples_ms: dict[str, tuple[float, ...]]  # by contender, one per round
    skipped: dict[str, str]  # baseline -> why
    best_baseline: str
    eager_ms: float
    compile_ms: float | None  # the fastest torch.compile setting
    optimized_ms: float
    speedup: float  # over the best baseline
    interval: tuple[float, float]
    policy: str = ""  # on a GPU: how it was timed, the same for every contender
    # For an fp32 model on a GPU: what merely turning TF32 on gives. It is less precise, so no baseline.
    tf32_ms: dict[str, float] = Field(default_factory=dict)
    extra_bytes: dict[str, int] = Field(default_factory=dict)  # that the patch holds between calls, by use
    shapes: tuple[str, ...] = ()  # where they vary: each time is the mean of one call on each of these
    generation: dict[str, TokenSpeed] = Field(default_factory=dict)  # by contender

    @property
    def won(self) -> bool:
        """Never over eager alone."""
        return self.compile_ms is not None and self.interval[0] > 1


class ModelVerdict(Record):
    """The check of a whole patched model and, if it passed, its race."""

    accepted: bool
    reason: str
    race: RaceResult | None = None


def tell_memory(extra_bytes: Mapping[str, int]) -> str:
    uses = {"prepared_weights": "prepared weights", "cuda_graphs": "CUDA graphs"}
    parts = [f"{tell_bytes(size)} for {uses.get(use, use)}" for use, size in extra_bytes.items() if size]
    return ", ".join(parts) or "no extra memory"


def tell_bytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size:,} bytes"
