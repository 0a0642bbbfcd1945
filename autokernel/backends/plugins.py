"""Back ends that other packages bring. See docs/extending.md."""

from importlib import metadata
from pathlib import Path
from typing import Any, Protocol, get_args

from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend

_GROUP = "autokernel.backends"


class Plugin(Protocol):
    """A class with an instance for each problem, which stands in for the built-in generator."""

    runs_as: Backend  # how its kernels are launched, and so how they are watched and timed

    def __call__(self, problem: Path, target: str | None) -> Any: ...


def plugin_names() -> list[str]:
    return sorted(metadata.entry_points(group=_GROUP).names - set(get_args(Backend)))


def load_plugin(name: str) -> Plugin:
    if name not in plugin_names():
        raise SetupError(f"The back end {name} is not installed. Install the package that brings it.")
    entry = metadata.entry_points(group=_GROUP)[name]
    try:
        plugin = entry.load()
    except Exception as error:
        raise SetupError(f"The back end {name} ({entry.value}) does not load: {error!r}") from error
    if getattr(plugin, "runs_as", None) not in get_args(Backend):
        raise SetupError(f"{entry.value} needs runs_as, one of: {', '.join(get_args(Backend))}.")
    return plugin
