"""CUDA-graph replay. Without a GPU, a recorder of ATen calls stands in: it too is bound to addresses."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from autokernel.harness.precision import LightDispatchMode
from autokernel.runtime import Library, Program, recorder
from autokernel.runtime.graph import GraphProgram
from autokernel.runtime.miss import MissWarning
from autokernel.runtime.watch import DeviceSamples

LARGE = 1 << 18  # floats: enough to be used where they lie


class Tape(LightDispatchMode):
    """Writes nothing while it records, and leaves the results undefined."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = functools.partial(func, *args, **(kwargs or {}))
        if func.is_view:
            return call()
        result = args[0] if func._schema.is_mutable else call().fill_(float("nan"))
        self.calls.append((call, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for call, result in self.calls:
            result.copy_(call())


class HostRecorder:
    def __init__(self):
        self.turn = functools.partial(contextlib.contextmanager(self._turn), threading.Lock())

    def _turn(self, lock):
        with lock:
            yield

    def record(self, launch):
        with Tape() as tape:
            results = launch()
        return tape.replay, results, sum(result.nbytes for result in tree_leaves(results))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        host = HostRecorder()
        monkeypatch.setattr(recorder, "recorder_of", lambda device: host)
        monkeypatch.setattr("autokernel.runtime.graph._gpu_of", lambda values: torch.device("cpu"))
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: torch.Stream("cpu"))
    return request.param


def replayed(function, results=("y",), written=()):
    """A graph of (x, weight) with `function(x, 2 * weight)` as its step, and how often Python ran that."""
    runs = []

    def step(x, doubled):
        runs.append(1)
        return function(x, doubled)

    program = Program(
        inputs=["x"],
        weights=["w"],
        prepare=[Library(lambda w: w * 2, ["w"], ["doubled"])],
        steps=[Library(step, ["x", "doubled"], results)],
        outputs=results,
    )
    return GraphProgram(program, ["x", "w"], written, results, replay=True), runs


def test_results_are_fresh_and_python_runs_only_to_record(device):
    graph, runs = replayed(lambda x, w: (x @ w).relu())
    weight, inputs = torch.randn(8, 8, device=device), torch.randn(5, 3, 8, device=device)
    with torch.inference_mode():
        results = [graph(inputs[0], weight)[0]]
    results += [graph(x, weight)[0] for x in inputs[1:]]
    assert_close(torch.stack(results), (inputs @ (2 * weight)).relu())
    assert len(runs) == 2 and not results[-1].is_inference()
    assert graph.prepared_bytes == weight.nbytes and graph.replay_bytes >= inputs[0].nbytes


def test_each_size_has_a_recording_of_its_own_up_to_a_limit(device, monkeypatch):
    monkeypatch.setattr("autokernel.runtime.graph._MOST_REPLAYED_SIZES", 2)
    runs = []
    step = Library(lambda n, x, w: runs.append(n) or x * w / n, ["n", "x", "w"], ["y"])
    program = Program(inputs=["n", "x"], weights=["w"], steps=[step], outputs=["y"])
    graph = GraphProgram(program, ["n", "x", "w"], [], ["y"], replay=True)
    weight = torch.randn(4, device=device)
    for rows in [2, 3, 5] * 3:
        x = torch.randn(rows, 4, device=device)
        assert_close(graph(rows, x, weight)[0], x * weight / rows)
    assert runs == [2, 2, 3, 3, 5, 5, 5]


def test_results_keep_their_strides_and_share_memory_as_they_did(device):
    def step(x, w):
        y = x * w
        return y.T, y[1]

    graph, runs = replayed(step, ("turned", "row"))
    weight, x = torch.ones(4, device=device), torch.randn(1, 4, device=device).expand(3, 4)
    graph(torch.zeros(1, 4, device=device).expand(3, 4), weight)
    turned, row = graph(x, weight)
    assert_close(turned, (2 * x).T, check_stride=True)
    row.zero_()
    assert not turned[:, 1].any() and len(runs) == 2


def test_a_result_that_is_a_view_of_an_input_stays_one(device):
    graph, _ = replayed(lambda x, w: (x * w, x[1:]), ("y", "view"))
    weight = torch.ones(4, device=device)
    for x in torch.randn(3, 4, device=device):
        y, view = graph(x, weight)
        assert view.data_ptr() == x[1:].data_ptr() and torch.equal(y, 2 * x)
    assert graph.replay_bytes == 0


def test_a_written_input_is_used_in_place_until_it_moves(device):
    graph, runs = replayed(lambda x, w: x.add_(w).sum(), written=["x"])
    weight, (cache, other) = torch.ones(4, device=device), torch.zeros(2, 4, device=device)
    assert [graph(cache, weight)[0].item() for _ in range(3)] == [8, 16, 24] and len(runs) == 2
    assert [graph(x, weight)[0].item() for x in (other, cache, other)] == [8, 32, 16] and len(runs) == 4
    assert (cache.tolist(), other.tolist()) == ([8] * 4, [4] * 4)


def test_a_large_input_is_copied_only_once_it_has_moved(device):
    graph, _ = replayed(lambda x, w: (x[:4] * w).sum())
    weight, inputs = torch.ones(4, device=device), torch.randn(3, LARGE, device=device)
    graph(inputs[0], weight)
    held = graph.replay_bytes
    for x in (inputs[0].neg_(), *inputs):
        assert_close(graph(x, weight)[0], 2 * x[:4].sum())
    assert graph.replay_bytes >= held + inputs[0].nbytes


@pytest.mark.parametrize("change", [lambda w: w.add_(1), lambda w: w.data.add_(1), lambda w: w.set_(w + 1)])
def test_changed_weights_are_used(device, change):
    graph, _ = replayed(torch.mul)
    weight, x = torch.ones(4, device=device), torch.ones(4, device=device)
    for _ in range(2):
        graph(x, weight)
    change(weight)
    assert [graph(x, weight)[0].tolist() for _ in range(2)] == [[4] * 4] * 2
    del weight
    assert graph.replay_bytes == graph.prepared_bytes == 0


def test_samples_see_a_write_that_leaves_no_version(device):
    weights = [torch.randn(5, 7, device=device).bfloat16().T, torch.tensor(1.0, device=device)]
    samples = DeviceSamples(weights)
    assert samples.unchanged()
    weights[0].data.neg_()
    assert not samples.unchanged()


def test_threads_and_streams_take_turns(device):
    graph, _ = replayed(lambda x, w: (x @ w).tanh())
    weight, inputs = torch.randn(64, 64, device=device) / 8, torch.randn(40, 16, 64, device=device)
    expected = (inputs @ (2 * weight)).tanh().cpu()

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else contextlib.nullcontext():
            return graph(x, weight)[0].cpu()

    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(call, inputs))), expected)


def test_a_recording_that_fails_leaves_plain_launches(device):
    def step(x, w):
        if len(runs) == 2:
            raise torch.OutOfMemoryError("no room")
        return x * w

    graph, runs = replayed(step)
    x, weight = torch.ones(2, 4, device=device)
    with pytest.warns(MissWarning, match="no room"):
        assert graph(x, weight)[0].tolist() == [2] * 4
    assert graph(3 * x, weight)[0].tolist() == [6] * 4


@pytest.mark.gpu
def test_a_caller_can_record_a_graph_of_its_own():
    graph, _ = replayed(torch.mul)
    x, weight = torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
    graph(x, weight)
    own = torch.cuda.CUDAGraph()
    with torch.cuda.graph(own):
        (result,) = graph(x, weight)
    x.fill_(3)
    own.replay()
    assert result.tolist() == [6] * 4
