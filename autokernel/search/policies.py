"""The policies that `--search` names."""

from autokernel.search.bandit import Bandit
from autokernel.search.map_elites import MapElites
from autokernel.search.mcts import Mcts
from autokernel.search.policy import Policy, Refine

POLICIES: dict[str, type[Policy]] = {
    "map-elites": MapElites,
    "mcts": Mcts,
    "bandit": Bandit,
    "refine": Refine,
}
