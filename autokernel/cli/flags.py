"""Reads the flags of `optimize`."""

import ast
import math
import re
from pathlib import Path
from typing import get_args

from autokernel.backends.plugins import load_plugin, plugin_names
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend
from autokernel.core.settings import EXTERNAL, WHOLE_MODEL
from autokernel.core.text import decode
from autokernel.search.policies import POLICIES

_PARALLEL = 4
_ROUNDS = 4  # that each line of descent should get, where --candidates is small
_LARGEST_KERNEL = 1_000_000  # bytes


def parse_backends(text: str, device: str) -> tuple[tuple[Backend, ...], str | None]:
    """The built-in back ends, which are none for "auto", and another package's if `text` names one."""
    plugin = text if text in plugin_names() else None
    text = load_plugin(plugin).runs_as if plugin else text
    known: dict[str, Backend] = {name: name for name in get_args(Backend)}
    names = [] if text == "auto" else list(dict.fromkeys(name.strip() for name in text.split(",")))
    if not known.keys() >= set(names):
        choices = ", ".join([*known, *plugin_names()])
        raise SetupError(f"--backend {text} is unknown. Use auto, {choices} or triton,cuda.")
    if "cpp" in names and (len(names) > 1 or device.startswith("cuda")):
        raise SetupError(
            f"--backend {plugin or 'cpp'} runs on the CPU alone. For a GPU, use auto, triton or cuda."
        )
    return tuple(known[name] for name in names), plugin


def parse_search(name: str) -> str:
    if name not in POLICIES:
        raise SetupError(f"--search {name} is unknown. Use one of: {', '.join(POLICIES)}.")
    return name


def parse_llm(llm: str, typed: set[str]) -> str | None:
    """`typed` has the flags on the command line. Others may describe an LLM that is turned off."""
    if not llm:
        raise SetupError("--llm is empty. Use none, external or PROVIDER/MODEL.")
    strays = sorted(typed & {"api_base", "price", "judge_llm", "effort"})
    if llm in ("none", EXTERNAL) and strays:
        flag = strays[0].replace("_", "-")
        raise SetupError(f"--{flag} describes an LLM. Name it with --llm PROVIDER/MODEL.")
    return None if llm == "none" else llm


def choose_parallel(given: int | None, llm: str | None, candidates: int | None) -> int:
    if given is not None:
        return given
    if llm in (None, EXTERNAL):
        return 1
    return _PARALLEL if candidates is None else max(1, min(_PARALLEL, candidates // _ROUNDS))


def parse_price(text: str | None, flag: str = "--price") -> tuple[float, float] | None:
    if text is None:
        return None
    refusal = SetupError(
        f"{flag} {text} is not IN,OUT: two amounts in dollars per million tokens, like 3,15."
    )
    try:
        price_in, price_out = map(float, text.split(","))
    except ValueError:
        raise refusal from None
    if not (0 <= price_in < math.inf and 0 <= price_out < math.inf):
        raise refusal
    return price_in, price_out


def parse_region(
    region: str | None, start_from: Path | None, dtype: str | None, dynamic: bool = False
) -> str | None:
    region = region or (WHOLE_MODEL if start_from else None)
    if region not in (None, WHOLE_MODEL) and not re.fullmatch(r"[^:]+:\w+", region or ""):
        raise SetupError(
            f"--region {region} is not package.module:function, or {WHOLE_MODEL} for the whole model."
        )
    if region == WHOLE_MODEL and dtype:
        raise SetupError(
            "--dtype cannot cast a model file that is itself the problem. Set the dtype in the file."
        )
    if region and dynamic:
        raise SetupError(
            "--dynamic does not go with --region or --start-from, whose patch is for fixed shapes."
        )
    return region


def read_kernel(path: Path | None) -> str | None:
    if path is None:
        return None
    if not path.is_file() or path.stat().st_size > _LARGEST_KERNEL:
        raise SetupError(f"--start-from {path} is not a file of at most {_LARGEST_KERNEL:,} bytes.")
    source = decode(path.read_bytes(), str(path))
    try:
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise SetupError(f"--start-from {path} is not valid Python: {error}") from None
    if "ModelNew" not in source:
        raise SetupError(
            f"{path} does not define ModelNew. Add that module, with a forward that calls your kernel."
        )
    return source
