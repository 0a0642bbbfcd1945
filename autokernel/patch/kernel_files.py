"""The files that hold a choice of kernels: the candidates, and a program for each graph that uses them."""

import ast
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from autokernel.core.graph import Occurrence
from autokernel.core.profile import Hotspot, Profile
from autokernel.patch.folder import SUBSTITUTES
from autokernel.patch.plan import graph_module
from autokernel.patch.render import render


class Selection(NamedTuple):
    sources: Mapping[str, str]  # of the chosen candidates, by hotspot id
    inductor: bool = False  # whether the rest goes through Inductor rather than ATen
    replay: bool = False  # whether the graphs that can be are replayed as CUDA graphs

    def choosing(self, hotspot: str, source: str | None) -> "Selection":
        """None leaves the hotspot to PyTorch."""
        others = {name: chosen for name, chosen in self.sources.items() if name != hotspot}
        return self._replace(sources=others if source is None else others | {hotspot: source})


def kernel_files(profile: Profile, selection: Selection) -> dict[str, str]:
    """Where chosen regions overlap, the larger one runs."""
    chosen = [hotspot for hotspot in profile.hotspots if hotspot.id in selection.sources]
    files: dict[str, str] = {}
    kernels: dict[Occurrence, str] = {}
    taken: set[tuple[str, str]] = set()
    for hotspot in sorted(chosen, key=lambda hotspot: -len(hotspot.occurrences[0].members)):
        module = _module(hotspot)
        for occurrence in hotspot.occurrences:
            members = {(occurrence.graph, member) for member in occurrence.members}
            if taken.isdisjoint(members):
                taken |= members
                kernels[occurrence] = module
                files[kernel_path(hotspot)] = _relocated(selection.sources[hotspot.id])
    for graph in profile.graphs:
        own = {place: module for place, module in kernels.items() if place.graph == graph.fingerprint}
        computes = any(statement.kind == "compute" for statement in graph.statements)
        replay = selection.replay and graph.replayable and computes
        if own or (replay and kernels):
            files[f"graph_{graph.fingerprint}.py"] = graph_module(
                graph, own, selection.inductor, replay, on_gpu=profile.hardware.device == "cuda"
            )
            files["kernels/__init__.py"] = ""
    return files


def substitute_files(profile: Profile, sources: Mapping[str, str]) -> dict[str, str]:
    """For hotspots that are one function's calls, or the whole model. `sources` are by hotspot id."""
    chosen = [hotspot for hotspot in profile.hotspots if hotspot.id in sources]
    if not chosen:
        return {}
    modules = {
        hotspot.substitution.signature: _module(hotspot) if hotspot.id in sources else ""
        for hotspot in profile.hotspots
        if hotspot.substitution
    }
    return {
        SUBSTITUTES: render(SUBSTITUTES, verified=chosen[0].substitution, modules=modules),
        "kernels/__init__.py": "",
        **{kernel_path(hotspot): _relocated(sources[hotspot.id]) for hotspot in chosen},
    }


def kernel_path(hotspot: Hotspot) -> str:
    return f"kernels/{_module(hotspot)}.py"


def _module(hotspot: Hotspot) -> str:
    return f"{hotspot.name}_{hotspot.id}"


def stands_alone(source: str) -> bool:
    """Whether the candidate needs no package but torch, and Triton, which comes with torch for a GPU."""
    modules: list[str] = []
    for node in ast.walk(ast.parse(_relocated(source))):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.append(node.module or "")
    return all(
        module.partition(".")[0] in {"torch", "triton", *sys.stdlib_module_names} for module in modules
    )


def _relocated(source: str) -> str:
    return re.sub(r"^(\s*from\s+)autokernel\.runtime\b", r"\1..runtime", source, flags=re.MULTILINE)
