"""The policies that `--search` names."""

from autokernel.search.map_elites import MapElites
from autokernel.search.policy import Policy, Refine

POLICIES: dict[str, type[Policy]] = {"map-elites": MapElites, "refine": Refine}
