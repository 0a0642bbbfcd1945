"""Each policy, and memory, through the commands and the real run loop."""

import itertools
import json

import pytest
from loopback_llm import LoopbackLlm
from world import advice, is_judge, kernel, run, start, status, world_fixture  # noqa: F401

from autokernel.search.policies import POLICIES

PLAN = {"edit": "insert", "under": "root", "intention": "Fuse", "gain": 9, "difficulty": 0, "confidence": 1}


@pytest.mark.parametrize("search", POLICIES)
def test_an_llms_winner_returns_in_a_later_session_at_no_cost(world, search):
    numbers = itertools.count(
        8
    )  # a little faster than the built-in kernels, so the root is still worth a plan

    def script(request):
        if request.system.startswith("You are the planner"):
            return json.dumps({"edits": [PLAN]})
        return advice() if is_judge(request.system) else kernel(next(numbers))

    with LoopbackLlm(script) as server:
        flags = "--llm", "openai/unlisted", "--api-base", server.api_base(), "--parallel", 1
        start(*flags, "--search", search, candidates=7)
    (first,) = status()["hotspots"]
    assert (first["candidates"], first["archive"][0]["coder"]) == (7, "llm")
    planned = [node for tree in first["trees"] for node in tree["nodes"] if node["intention"] == "Fuse"]
    assert [node["attempts"] > 0 for node in planned] == [True] * (search == "mcts")

    run("optimize", "model.py", "--candidates", 1)
    assert status()["hotspots"][0]["best_speedup"] == first["best_speedup"]
    run("optimize", "model.py", "--candidates", 1, "--no-memory")
    assert status()["hotspots"][0]["best_speedup"] < first["best_speedup"]
