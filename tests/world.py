"""The commands over a real session, with stand-ins for capture, the harness, assembly and the race."""

import json
from collections import Counter

import made_up
import pytest
from typer.testing import CliRunner

from autokernel.agents.roles import Draft
from autokernel.cli.main import app
from autokernel.core.profile import ModelIdentity
from autokernel.core.record import digest
from autokernel.executor import local
from autokernel.pipeline import device_jobs, metering, work


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def status(*arguments):
    return json.loads(run("status", *arguments, "--json").stdout)


class World:
    """Counts the slow work that finishes. Each kernel is faster than the one before."""

    def __init__(self, folder):
        self.model = folder / "model.py"
        self.sibling = folder / "layers.py"
        self.model.write_text("from layers import Model\n")
        self.sibling.write_text("class Model: ...\n")
        self.hardware, self.weights = made_up.HARDWARE, "first"
        self.verdict = made_up.raced(10)
        self.evaluation = None
        self.done = Counter()
        self.faults = {}

    def work(self, name):
        if fault := self.faults.pop((name, self.done[name]), None):
            raise fault
        self.done[name] += 1

    def identify(self, path, placement=None):
        sources = {file.name: digest(file.read_bytes()) for file in (self.model, self.sibling)}
        return ModelIdentity(sources=sources, weights=self.weights), self.hardware

    def profile_model(self, path, folder, progress, placement):
        self.work("profile")
        (folder / "[bold]a.py").write_text("the problem")
        hotspot = made_up.hotspot("[bold]a", folder=folder, floor_ms=0.01)
        return made_up.profile(hotspot, hardware=self.hardware, identity=self.identify(path)[0])

    def knobs(self, brief):
        return ()

    def write(self, brief, steering):
        self.work("write")
        return Draft(source=f"kernel {len(brief.tried) + 1}", choices={})

    def evaluate(self, problem, source):
        assert problem.path.read_text() == "the problem"
        self.work("evaluate")
        return self.evaluation or made_up.correct(9 / int(source.split()[-1]))

    def close(self):
        pass

    rest = close

    def assemble(self, path, profile, elites, progress):
        self.work("assemble")
        return {"kernels/a.py": elites["[bold]a"][0].source + "\n"}

    def judge_kernels(self, path, profile, kernel_files, progress):
        self.work("race")
        return self.verdict, {"__init__.py": "# the patch\n", "load.py": "", **kernel_files}


@pytest.fixture(name="world")
def world_fixture(tmp_path, monkeypatch):
    world = World(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("profile_model", "assemble", "judge_kernels", "identify"):
        monkeypatch.setattr(device_jobs, name, getattr(world, name))
    monkeypatch.setattr(local, "Slot", lambda aim, environment: world)
    monkeypatch.setattr(work, "BuiltinCoder", lambda: world)
    monkeypatch.setattr(metering, "BACK_OFF", lambda state: 0)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return world


def start(*flags, candidates=3, code=0):
    return run("optimize", "model.py", "--session", "séance 1", "--candidates", candidates, *flags, code=code)


def kernel(number):
    """A coder's reply. The higher the number, the faster."""
    return f"```python\nclass ModelNew: ...  # {number}\n```"


def advice():
    return json.dumps({"finding": "It is slow.", "remedy": "Unroll the loop."})


def is_judge(system):
    return system.startswith("You are the judge")
