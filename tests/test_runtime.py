import copy
import gc
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autokernel.harness.memory import GuardedAllocations
from autokernel.runtime import Buffer, Call, Kernel, Library, Program, ProgramModule, native
from autokernel.runtime.build import BuildError, build
from autokernel.runtime.executable import Executable
from autokernel.runtime.graph import GraphProgram
from autokernel.runtime.memory import plan_offsets
from autokernel.runtime.watch import refresh_weights

SIZE = 64
SOURCE = """
#include "ak/step.h"
// Reads the element that the other thread wrote, so a missing barrier shows.
AK_STEP(reverse_and_add) {
  const ak::Index size = step.sizes[0];
  ak::for_each<ak::even>(step, size, [&](ak::Index i) {
    step.buffer<float>(2)[i] = step.buffer<float>(0)[size - 1 - i] + step.buffer<float>(1)[i];
  });
}
"""


def candidate(strides=None):
    layouts = {name: Buffer((8, 8)) for name in ("x", "w0", "doubled")} | {
        "y": Buffer((8, 8), strides=strides)
    }

    class ModelNew(ProgramModule):
        program = Program(
            inputs=["x"],
            weights=["w0"],
            outputs=["y"],
            buffers=layouts,
            prepare=[Library(lambda weight: weight * 2, ["w0"], ["doubled"])],
            steps=[Kernel("reverse_and_add", ["x", "doubled"], ["y"], sizes=[SIZE])],
            source=SOURCE,
        )

    return ModelNew


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w0 = torch.nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return x.flip(0, 1) + 2 * self.w0


def chain(*candidates):
    steps = [Call(inner, [f"x{i}"], ["w"], [f"x{i + 1}"]) for i, inner in enumerate(candidates)]
    return Executable(Program(inputs=["x0"], weights=["w"], outputs=[f"x{len(steps)}"], steps=steps))


def expected(x, weight, times):
    for _ in range(times):
        x = x.flip(0, 1) + 2 * weight
    return x


def test_calls_in_a_row_are_one_native_call(monkeypatch):
    launches, launch = [], native.launch
    monkeypatch.setattr(native, "launch", lambda *args: launches.append(launch(*args)))
    x, weight = torch.randn(2, 8, 8)
    assert torch.equal(chain(*[candidate()] * 25)([x], [weight])[0], expected(x, weight, 25))
    assert len(launches) == 1


def test_a_plain_module_is_a_python_step_that_leaves_the_random_stream_alone():
    x, weight = torch.randn(2, 8, 8)
    state = torch.get_rng_state()
    assert torch.equal(chain(candidate(), Plain, candidate())([x], [weight])[0], expected(x, weight, 3))
    assert torch.equal(torch.get_rng_state(), state)


def test_neighbours_may_disagree_on_a_layout():
    x, weight = torch.randn(2, 8, 8)
    result = chain(candidate(strides=(1, 8)), candidate())([x.t()], [weight])[0]
    assert torch.equal(result, expected(expected(x.t(), weight, 1).t(), weight, 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[3, 3].add_(1),
        lambda weight: weight.data.mul_(3),
        lambda weight: setattr(weight, "data", torch.randn(8, 8)),
        lambda weight: (weight.data[3, 3].add_(1), refresh_weights()),
    ],
)
def test_changed_weights_are_prepared_again(change):
    run, x, weight = chain(candidate()), torch.randn(8, 8), torch.randn(8, 8)
    run([x], [weight])
    change(weight)
    assert torch.equal(run([x], [weight])[0], expected(x, weight, 1))


def test_prepared_weights_end_with_their_weights():
    run, weights = chain(candidate()), [torch.randn(8, 8), torch.randn(8, 8)]
    for position in range(2):
        run([torch.randn(8, 8)], [weights[position]])
    assert run.prepared_bytes == 2 * SIZE * 4
    weights.pop()
    gc.collect()
    assert run.prepared_bytes == SIZE * 4


def test_threads_share_no_scratch_and_results_stay():
    run, weight, inputs = chain(*[candidate()] * 9), torch.randn(8, 8), torch.randn(200, 8, 8)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: run([x], [weight])[0], inputs))
    assert all(torch.equal(result, expected(x, weight, 9)) for x, result in zip(inputs, results, strict=True))


def test_a_forked_process_does_not_wait_for_its_parent_s_threads():
    run, x, weight = chain(candidate()), torch.randn(8, 8), torch.randn(8, 8)
    (before,) = run([x], [weight])
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(0 if torch.equal(run([x], [weight])[0], before) else 1), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_write_to_an_argument_with_an_alias_is_noticed():
    program = Program(inputs=["a", "b"], outputs=["c"], steps=[Library(torch.add, ["a", "b"], ["c"])])
    graph, x = GraphProgram(program, ["a", "b"], ["a"], ["c"]), torch.randn(4)
    assert graph.writes_to_shared_memory([x, x[:]])
    assert not graph.writes_to_shared_memory([x, x.clone()])


def test_a_copy_of_a_module_has_its_own_weights():
    module, x = candidate()(), torch.randn(8, 8)
    module(x)
    twin = copy.deepcopy(module)
    twin.w0.add_(1)
    assert torch.equal(twin(x), module(x) + 2)


def test_mistakes_are_named_before_any_native_code_runs():
    with pytest.raises(ValueError, match=r"x is torch.float32 \(4, 4\), but the program declares"):
        candidate()()(torch.randn(4, 4))
    with pytest.raises(ValueError, match="reads z before"):
        Executable(Program(inputs=["x"], outputs=["y"], steps=[Library(torch.neg, ["z"], ["y"])]))
    with pytest.raises(ValueError, match="writes x"):
        Executable(Program(inputs=["x"], outputs=["x"], steps=[Library(torch.neg, ["x"], ["x"])]))
    with pytest.raises(BuildError, match="nonsense"):
        build("nonsense")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 8), st.integers(1, 5)), max_size=12))
def test_buffers_that_live_together_never_overlap(buffers):
    sizes = {str(i): size for i, (size, _, _) in enumerate(buffers)}
    lifetimes = {str(i): range(start, start + length) for i, (_, start, length) in enumerate(buffers)}
    offsets, total = plan_offsets(sizes, lifetimes)
    for step in range(13):
        used = [
            byte for n in sizes if step in lifetimes[n] for byte in range(offsets[n], offsets[n] + sizes[n])
        ]
        assert len(used) == len(set(used))
        assert all(byte < total for byte in used)


def test_a_check_sees_the_results_that_a_native_call_allocates():
    program = Program(
        inputs=["x"],
        outputs=["y"],
        buffers={"x": Buffer([1]), "y": Buffer([2])},
        steps=[Kernel("half", ["x"], ["y"])],
        source='#include "ak/step.h"\nAK_STEP(half) { *step.buffer<float>(1) = 1; }',
    )
    x = torch.zeros(1)
    with GuardedAllocations():
        (y,) = Executable(program)([x], [])
    assert y[0] == 1 and y[1].isnan()
