"""One patch for a range of shapes, and for the network under a generation loop."""

import copy
import importlib
import pickle
import sys

import pytest
import torch

from autokernel.capture.entries import find_entries
from autokernel.capture.index_checks import CheckedIndices
from autokernel.capture.model_file import ModelFile
from autokernel.codegen.generator import Generator
from autokernel.core.errors import SetupError
from autokernel.core.profile import Ceilings, Placement
from autokernel.harness.model_check import ModelCheck
from autokernel.harness.token_clock import TokenClock
from autokernel.harness.twins import without_patch
from autokernel.patch.folder import folder_files, write_folder
from autokernel.patch.kernel_files import Selection, kernel_files
from autokernel.profiling import measure
from autokernel.profiling.profiler import Profiler

ENCODER = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(48, 64)

    def forward(self, x, mask):
        return (self.project(x) * mask[..., None]).sum(1) / x.shape[1]

def get_inputs():
    return [torch.randn(2, 9, 48), torch.rand(2, 9) > 0.3]
"""

WITH_EMPTY_INPUT = ENCODER.replace("x, mask):", "x, mask, past):").replace("0.3]", "0.3, torch.zeros(2, 0)]")

CHAT = """
import torch
from torch import nn

class Cache:
    keys = None

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)

    def forward(self, tokens, cache):
        new = self.embed(tokens)[:, None]
        keys = cache.keys = new * 1 if cache.keys is None else torch.cat([cache.keys, new], 2)
        return self.head(nn.functional.scaled_dot_product_attention(new[:, :, -1:] / 4, keys, keys)[:, 0])

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, tokens, steps=4, pick=lambda logits: logits.argmax(-1)):
        cache, fed = Cache(), tokens
        for _ in range(steps):
            tokens = torch.cat([tokens, pick(self.net(fed, cache)[:, -1])[:, None]], 1)
            fed = tokens[:, -1:]
        return tokens

def get_inputs():
    return [torch.randint(50, (1, 5))]
"""


def model_file(folder, text, dynamic=False):
    (folder / "model.py").write_text(text)
    return ModelFile(folder / "model.py", Placement(dynamic=dynamic))


def with_starters(file, package, monkeypatch):
    """The patch's folder, with the generator's first kernel for each fine hotspot."""
    monkeypatch.setattr(measure, "_SECONDS", 0.01)
    ceilings = Ceilings(flops_per_s=1e11, memory_bytes_per_s=1e10, cache_bytes_per_s=1e11)
    monkeypatch.setattr("autokernel.profiling.profiler.measure_ceilings", lambda *_: ceilings)
    monkeypatch.syspath_prepend(file.path.parent)
    profiler = Profiler()
    profiler.load(file.path, file.placement)
    profiler.capture()
    profile = profiler.profile(file.path.parent)
    fine = [hotspot for hotspot in profile.hotspots if hotspot.grain == "fine"]
    sources = {hotspot.id: Generator(hotspot.problem.path, "cpp").source({}) for hotspot in fine}
    files = folder_files(file.path, profile, kernel_files(profile, Selection(sources)))
    write_folder(files, file.path.parent / package)
    return importlib.import_module(package)


@torch.no_grad()
def test_one_patch_serves_every_batch_and_length(tmp_path, monkeypatch):
    file = model_file(tmp_path, ENCODER + 'DYNAMIC_DIMS = {0: {0: "b", 1: "n"}, 1: {0: "b", 1: "n"}}')
    patch = with_starters(file, "encoder_kernels", monkeypatch)
    model, plain = patch.apply(file.build()), file.build()
    shapes = [(48, 48), (1, 70), (3, 1), (1, 1), *((b, n) for b in (2, 5) for n in range(2, 14))]
    for shape in shapes:
        x, mask = torch.randn(*shape, 48), torch.rand(shape) > 0.3
        torch.testing.assert_close(model(x, mask=mask), plain(x, mask))
        assert not vars(x), "a mark would change the caller's own torch.compile"
    assert patch.stats() == {"hits": len(shapes), "misses": {}}
    assert patch.extra_memory()["prepared_weights"] == model.project.weight.nbytes

    x, mask = torch.randn(3, 4, 48), torch.rand(1, 4) > 0.3
    with pytest.warns(UserWarning, match="axes named b that differ"):
        torch.testing.assert_close(model(x, mask), plain(x, mask))
    model.project.weight.neg_()
    for x in (torch.randn(1, 4, 48), torch.randn(2, 1, 48)):
        mask = torch.ones(x.shape[:2], dtype=torch.bool)
        torch.testing.assert_close(model(x, mask), without_patch(model)(x, mask))


@torch.no_grad()
def test_generation_runs_kernels_at_every_step_of_unseen_prompts(tmp_path, monkeypatch):
    file = model_file(tmp_path, CHAT)
    patch = with_starters(file, "chat_kernels", monkeypatch)
    file = ModelFile(file.path)  # pickle wants the class of the latest import
    model, plain = patch.apply(file.build()), file.build()
    for shape in ((1, 2), (1, 40), (6, 3)):
        prompt = torch.randint(50, shape)
        assert torch.equal(model(prompt, 12), plain(prompt, 12))

    def sampled(model):
        torch.manual_seed(0)
        return model(prompt, 12, lambda logits: logits.softmax(-1).multinomial(1)[:, 0])

    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(sampled(twin), sampled(plain))
    sampled(without_patch(model))
    assert patch.stats() == {"hits": 6 * 12, "misses": {}}
    assert "forward" in vars(patch.apply(plain.net)), "a server may hold the network alone"


def test_the_flag_finds_the_axes_that_the_model_lets_vary(tmp_path):
    file = model_file(tmp_path, ENCODER, dynamic=True)
    axes = {"x": ("batch", "length", None), "mask": ("batch", "length")}
    assert find_entries(file, file.build()).modules == {"": axes}
    file = model_file(tmp_path, ENCODER)
    assert find_entries(file, file.build()).modules == {}


@pytest.mark.parametrize(
    ("dims", "cause"),
    [
        ("{0: {5: 'n'}}", "does not fit"),
        ("{0: {0: 'n', 1: 'n'}}", "'n' differ in size"),
        ("{2: {1: 'n'}}", "cannot leave it empty"),
    ],
)
def test_wrong_dynamic_dims_are_named(dims, cause, tmp_path):
    file = model_file(tmp_path, f"{WITH_EMPTY_INPUT}DYNAMIC_DIMS = {dims}")
    with pytest.raises(SetupError, match=cause):
        find_entries(file, file.build())


def test_an_empty_axis_is_not_guessed_to_vary(tmp_path):
    file = model_file(tmp_path, WITH_EMPTY_INPUT, dynamic=True)
    assert find_entries(file, file.build()).modules[""]["past"] == ("batch", None)


def test_finding_entries_repeats_no_call(tmp_path):
    def batches_run(text):
        file, batches = model_file(tmp_path, text), []
        model = file.build()
        model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
        find_entries(file, model)
        return batches

    assert batches_run(ENCODER) == []
    assert batches_run(CHAT + "DYNAMIC_DIMS = {0: {0: 'b', 1: 'n'}}") == [1, 3]


def test_the_check_finds_a_fault_that_only_other_shapes_show(tmp_path):
    file = model_file(tmp_path, ENCODER, dynamic=True)
    model = file.build()
    check = ModelCheck(file, model, varying=[""])
    assert check.fault(model) is None
    assert check.fault(lambda x, mask: model(x, mask) * x.shape[1] / 9).startswith("on 2x1x48 and 2x1:")


def test_tokens_are_timed_from_the_steps(tmp_path, monkeypatch):
    file, clock = model_file(tmp_path, CHAT), TokenClock()
    model = file.build()
    model.net.register_forward_hook(clock.stamp)
    times = iter([0, 0.3, 0.4, 0.5, 0.8])
    monkeypatch.setattr(sys.modules[TokenClock.__module__].time, "perf_counter", lambda: next(times))
    clock.timing("eager", model)(torch.randint(50, (2, 5)))
    monkeypatch.undo()
    assert clock.medians()["eager"].model_dump() == pytest.approx({"first_token_ms": 300, "tokens_per_s": 12})


@pytest.mark.parametrize(
    ("look_up", "inside", "outside"),
    [
        (lambda table, at: torch.nn.functional.embedding(at, table), 3, 4),
        (lambda table, at: table.index_select(1, at), 0, -1),
        (lambda table, at: table[:, at], -2, -3),
    ],
)
def test_an_index_is_checked_before_a_gpu_would_meet_it(look_up, inside, outside):
    table = torch.randn(4, 2)
    with CheckedIndices():
        assert look_up(table, torch.tensor([inside])).numel()
        with pytest.raises(IndexError, match="out of range for an axis of"):
            look_up(table, torch.tensor([inside, outside]))
