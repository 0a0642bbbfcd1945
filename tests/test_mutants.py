"""The mutation benchmark, at its smallest."""

import itertools
import json

import pytest
from typer.testing import CliRunner

from autokernel.bench.families import write_family
from autokernel.bench.mutants import oracle, run
from autokernel.bench.mutants.edits import KINDS, mutants_of
from autokernel.bench.mutants.summary import summarise
from autokernel.cli.main import app
from autokernel.cli.views.mutants import show
from autokernel.codegen.generator import Generator

pytest.importorskip("triton")


@pytest.mark.parametrize("backend", ["cpp", "triton"])
def test_mutants_are_seeded_one_line_edits_of_every_kind(tmp_path, backend):
    source = Generator(write_family(tmp_path, "softmax"), backend).source({})
    first, again, other = (list(itertools.islice(mutants_of(source, backend, seed), 9)) for seed in "aab")
    assert first == again != other and {mutant.kind for mutant in first} == set(KINDS)
    for mutant in first:
        assert sum(a != b for a, b in zip(source.split("\n"), mutant.source.split("\n"), strict=True)) == 1


def test_the_oracle_tells_a_fault_from_rounding(tmp_path):
    path = write_family(tmp_path, "softmax", M=2, N=20)
    source = (
        "import torch\nclass ModelNew(torch.nn.Module):\n"
        "    def forward(self, x):\n        x = x * 0.5\n        return {}\n"
    )
    bodies = ("x.softmax(-1)", "x.double().softmax(-1).float()", "x.exp() / x.exp().sum(-1, True)", "x.oops")
    original, finer, overflowing, broken = (oracle.observe(path, source.format(body)) for body in bodies)
    effects = [oracle.effect(each, original) for each in (original, finer, overflowing)]
    assert effects == ["none", "rounding", "changed"] and overflowing.passes_kernelbench and broken is None


def test_a_run_scores_its_mutants_and_lists_a_survivor(capsys):
    original, *mutants = run.examine(run.Subject("row_sum", "triton", "float32"), 2, seed=0)
    assert not original.rejected and len(mutants) == 2
    assert all(mutant.rejected for mutant in mutants if mutant.effect == "changed")
    survivor = mutants[0].model_copy(update={"effect": "changed", "rejected": False})
    summary = summarise([original, survivor], {"a": 1.0, "b": 2.0, "c": 9.0})
    show(summary, as_json=False)
    assert f"+ {survivor.after}" in capsys.readouterr().out
    show(summary, as_json=True)
    printed = json.loads(capsys.readouterr().out)
    assert (printed["groups"]["changed: all"]["rejected"], printed["median_turnaround_s"]) == (0, 2)


def test_an_unknown_family_is_refused():
    result = CliRunner().invoke(app, ["bench", "mutants", "--family", "nope"])
    assert result.exit_code == 2 and "softmax" in result.stderr
