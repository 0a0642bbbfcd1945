"""The examples of docs/extending.md."""

import tomllib

import made_up
import pytest
from manual import examples
from world import run, start, status, world_fixture  # noqa: F401

import autokernel
from autokernel.agents.builtin import BuiltinCoder
from autokernel.pipeline import work
from autokernel.search.policies import POLICIES

BACK_END, POLICY = examples("extending.md")
PROBLEM = """\
import torch

aten = torch.ops.aten

class Model(torch.nn.Module):
    def forward(self, x0):
        y = aten.%s.default(x0)
        return y

def get_inputs():
    return [torch.randn(4, 9)]
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    ((group, points),) = tomllib.loads(examples("extending.md", "toml")[0])["project"]["entry-points"].items()
    points |= {"broken": "no_such_package:Kernels", "unmarked": "pathlib:Path"}
    info = tmp_path / "site" / "relu_backend-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: relu-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map("=".join, points.items())]))
    (info.parent / "relu_backend.py").write_text(BACK_END)
    monkeypatch.syspath_prepend(info.parent)


def test_a_back_end_is_found_by_its_entry_point(world, installed, tmp_path, monkeypatch):
    def profile_model(path, folder, progress, placement):
        for name in ("relu", "tanh"):
            (folder / f"{name}.py").write_text(PROBLEM % name)
        hotspots = (made_up.hotspot(name, folder=folder) for name in ("relu", "tanh"))
        return made_up.profile(*hotspots, identity=world.identify(path)[0])

    sources = []
    world.evaluate = lambda problem, source: sources.append(source) or made_up.correct(5)
    monkeypatch.setattr("autokernel.pipeline.device_jobs.profile_model", profile_model)
    monkeypatch.setattr("autokernel.pipeline.device_jobs.assemble", lambda *_: {})
    monkeypatch.setattr(work, "BuiltinCoder", BuiltinCoder)
    said = start("--backend", "relu", candidates=1).stderr
    assert "Back end: relu" in said
    said += run("resume", "--candidates", 5).stderr
    assert "this back end writes only ReLU" in said
    assert ["ak::even" in source for source in sources] == [True, False]

    (tmp_path / "reference.py").write_text(PROBLEM % "relu")
    (tmp_path / "candidate.py").write_text(sources[0])
    assert autokernel.check(tmp_path / "reference.py", tmp_path / "candidate.py").timing


@pytest.mark.parametrize(
    ("name", "cause"), [("broken", "no_such_package"), ("unmarked", "runs_as"), ("rleu", "broken, relu")]
)
def test_a_bad_back_end_is_named(world, installed, name, cause):
    assert cause in start("--backend", name, code=2).stderr


def test_a_policy_is_one_class_and_one_name(world, monkeypatch):
    namespace = {}
    exec(POLICY, namespace)
    monkeypatch.setitem(POLICIES, "any-elite", namespace["AnyElite"])
    start("--search", "any-elite")
    assert [each["parent"] for each in status()["hotspots"][0]["lineage"]] == [None, 1, 2]
