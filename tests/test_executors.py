"""The contract of an executor. test_ray.py runs this file again, on a cluster."""

import contextlib
import os
from pathlib import Path

import executor_jobs
import loopback_cluster
import pytest

from autokernel.core.errors import MachineError, SetupError
from autokernel.core.problem import Problem
from autokernel.core.progress import Progress
from autokernel.executor.interface import Destination, Job
from autokernel.executor.opening import open_executor
from autokernel.sandbox.level import containment

FILES = Path(__file__).parent / "harness_files"
REFERENCE = (FILES / "reference.py").read_text().replace("DYNAMIC_DIMS", "UNUSED")
CORRECT = (FILES / "with_program.py").read_text()
KEY = "sk-for-the-driver-alone-0123456789"
# Ends the harness's own process, the first so many times that it is imported.
FATAL = """
import os, pathlib
if marks := sorted(pathlib.Path({folder!r}).glob("*.life")):
    marks[0].unlink()
    os._exit(9)
"""


class Transcript(Progress):
    def __init__(self):
        self.lines = []

    @contextlib.contextmanager
    def step(self, title):
        self.lines.append(f"{title} ...")
        yield
        self.lines.append(f"{title}: done")

    def note(self, text):
        self.lines.append(text)


@pytest.fixture(scope="module")
def progress():
    return Transcript()


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    problem = Problem(folder=tmp_path_factory.mktemp("problem"), file="reference.py")
    problem.path.write_text(REFERENCE)
    return problem


@pytest.fixture(scope="module")
def executor(progress, problem):
    address = loopback_cluster.cluster().address if loopback_cluster.WANTED else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        with open_executor(address, progress) as executor:
            executor.aim(Destination("cpu"))
            yield executor
    with pytest.raises((MachineError, RuntimeError)):
        executor.evaluate(problem, CORRECT).result()


def test_each_submission_gets_its_own_verdict_which_names_the_hardware(executor, problem):
    sources = [CORRECT, CORRECT.replace("* gain[i]", "+ gain[i]"), "import os; os.abort()"]
    futures = [executor.evaluate(problem, source) for source in sources]
    right, wrong, crash = (future.result() for future in futures)
    assert right.accepted and right.timing and wrong.rejected and "crashed" in crash.reason
    assert right.hardware == wrong.hardware == crash.hardware and right.hardware.device == "cpu"
    assert executor.slots >= 1


def test_a_candidate_is_contained(executor, problem, tmp_path):
    candidate = f"""
import contextlib, os
with contextlib.suppress(OSError):
    open({str(tmp_path / "written")!r}, "w")
raise ValueError("the key is " + os.environ.get("OPENAI_API_KEY", "absent"))
"""
    assert "the key is absent" in executor.evaluate(problem, candidate).result().reason
    assert (tmp_path / "written").exists() == (containment().level != "bubblewrap")


def test_a_fault_of_the_problem_is_raised_with_the_drivers_path(executor, tmp_path):
    (tmp_path / "broken.py").write_text("raise KeyError('no such weight')")
    with pytest.raises(SetupError, match="no such weight") as raised:
        executor.evaluate(Problem(folder=tmp_path, file="broken.py"), CORRECT).result()
    assert not isinstance(raised.value, MachineError) and str(raised.value).startswith(str(tmp_path))


@pytest.mark.parametrize(("deaths", "reason"), [(1, "its own fault"), (2, "crashed twice")])
def test_a_lost_harness_costs_a_retry_and_a_second_loss_is_a_crash(executor, tmp_path, deaths, reason):
    for number in range(deaths):
        (tmp_path / f"{number}.life").touch()
    (tmp_path / "fatal.py").write_text(FATAL.format(folder=str(tmp_path)) + REFERENCE)
    future = executor.evaluate(Problem(folder=tmp_path, file="fatal.py"), "raise ValueError('its own fault')")
    assert reason in future.result().reason and not list(tmp_path.glob("*.life"))


def test_a_job_reads_writes_and_reports_as_if_it_ran_here(executor, progress, tmp_path):
    model, folder = tmp_path / "mon modèle.py", tmp_path / "out"
    model.write_text("import layers")
    (tmp_path / "layers.py").write_text("the_sibling = 1")
    folder.mkdir()
    result = executor.run(Job("A job", executor_jobs.copy_sibling, (model, folder), model, folder))
    assert result == {"copy": folder / "deep" / "copy"} and result["copy"].read_text() == "the_sibling = 1"
    assert progress.lines[-3:] == ["Copying ...", f"from {model}", "Copying: done"]
    with pytest.raises(SetupError, match=f"^{model} is at fault$"):
        executor.run(Job("A job", executor_jobs.refuse, (model,), model))


def test_a_jobs_progress_arrives_whole_and_in_order(executor, progress):
    executor.run(Job("A job", executor_jobs.count_aloud, (200,)))
    assert progress.lines[-200:] == list(map(str, range(200)))


if loopback_cluster.WANTED:

    def test_keys_stay_on_the_driver(executor, progress, tmp_path):
        model = tmp_path / "model.py"
        model.write_text("files = '.env', 'config.json', 'settings.json', 'credentials.json'")
        for name in (".env", "config.json", "credentials.json", "unrelated.txt"):
            (tmp_path / name).write_text("{}")
        (tmp_path / "settings.json").write_text(KEY)
        environment, names = executor.run(Job("A job", executor_jobs.surroundings, (model,), model))
        assert KEY in os.environ.values() and KEY not in environment.values()
        assert names == ["config.json", "model.py"] and "settings.json looks like a key" in progress.lines[-1]

    def test_a_candidate_whose_ray_worker_dies_twice_is_a_crash(executor, problem):
        future = executor.evaluate(problem, "import time; time.sleep(100)")
        for _ in range(2):
            _, worker = loopback_cluster.evaluating()
            worker.kill()
            worker.wait()
        assert "crashed twice" in future.result().reason and future.result().hardware
