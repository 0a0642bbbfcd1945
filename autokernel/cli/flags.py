"""Reads the flags of `optimize`, and refuses what this release cannot do."""

import math

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend
from autokernel.search.policies import POLICIES

_BACKENDS: dict[str, Backend] = {"auto": "cpp", "cpp": "cpp", "triton": "triton"}


def require_cpu(device: str) -> None:
    if device not in ("cpu", "auto"):
        raise SetupError(
            f"--device {device} is not in this release, which optimizes for the CPU. Leave it out."
        )


def parse_backend(name: str) -> Backend:
    if name not in _BACKENDS:
        raise SetupError(f"--backend {name} is not in this release. Use one of: {', '.join(_BACKENDS)}.")
    return _BACKENDS[name]


def parse_search(name: str) -> str:
    if name not in POLICIES:
        raise SetupError(f"--search {name} is not in this release. Use one of: {', '.join(POLICIES)}.")
    return name


def parse_llm(llm: str, api_base: str | None, price: str | None) -> str | None:
    if llm in ("external", ""):
        raise SetupError(f"--llm {llm!r} is not in this release. Use none or PROVIDER/MODEL.")
    if llm != "none":
        return llm
    if api_base is not None or price is not None:
        raise SetupError("--api-base and --price describe an LLM. Name it with --llm PROVIDER/MODEL.")
    return None


def parse_price(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    refusal = SetupError(
        f"--price {text} is not IN,OUT: two amounts in dollars per million tokens, like 3,15."
    )
    try:
        price_in, price_out = map(float, text.split(","))
    except ValueError:
        raise refusal from None
    if not (0 <= price_in < math.inf and 0 <= price_out < math.inf):
        raise refusal
    return price_in, price_out
