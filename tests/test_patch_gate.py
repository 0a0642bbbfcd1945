import copy
import importlib
import inspect
import sys
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from patch_fixtures import HARDWARE, MODEL, kernel_files, whole_folder, write_model
from torch._dynamo.utils import counters

from autokernel.capture.model_file import ModelFile
from autokernel.patch.folder import write_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*runs the original code")

X = torch.linspace(-2, 3, 24).reshape(3, 8)
BRANCHING = MODEL.replace(
    "        return torch.tanh",
    "        x = x + 1\n        if x.sum() < -50:\n            return x.cos()\n        return torch.tanh",
)


@pytest.fixture
def patched(tmp_path, monkeypatch):
    """Gives the imported folder, a patched model and its unpatched twin."""
    monkeypatch.syspath_prepend(tmp_path)

    def make(source=MODEL, change_kernels=lambda kernels: {"kernels": kernels}):
        path = write_model(tmp_path, source)
        name = f"kernels_{uuid.uuid4().hex}"
        write_folder(whole_folder(path, **change_kernels(kernel_files(path))), tmp_path / name)
        importlib.invalidate_caches()
        folder, file = importlib.import_module(name), ModelFile(path)
        return folder, folder.apply(file.build()), file.build()

    with torch.no_grad():
        yield make


def kernel_calls(folder):
    modules = [each for name, each in sys.modules.items() if name.startswith(f"{folder.__name__}.graph_")]
    return sum(len(each.calls) for each in modules)


def test_the_model_looks_the_same_and_runs_kernels(patched):
    folder, model, original = patched()
    gate = model.forward
    assert folder.apply(model).forward is gate
    assert type(model) is type(original) and "forward" not in vars(original)
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    assert model.state_dict().keys() == original.state_dict().keys()
    assert torch.equal(model(X), original(X))
    assert torch.equal(model(x=X), original(X))
    with torch.inference_mode():
        assert torch.equal(model(X.clone()), original(X))
    model.training = True  # as a new Model() is, whose children are in evaluation mode
    assert torch.equal(model(X), original(X))
    assert folder.stats() == {"hits": 4, "misses": {}} and kernel_calls(folder) == 4


def test_copies_have_their_own_weights_and_cost_no_trace(patched):
    folder, model, original = patched()
    model(X)
    traces = counters["stats"]["unique_graphs"]
    for step in range(12):
        twin = copy.deepcopy(model)
        twin.layer.bias.add_(step + 1)
        assert torch.equal(twin(X), type(model).forward(twin, X))
    assert torch.equal(model(X), original(X))
    assert folder.stats() == {"hits": 14, "misses": {}}
    assert counters["stats"]["unique_graphs"] == traces


def test_other_inputs_warn_once_and_cost_no_trace(patched):
    folder, model, original = patched()
    traces = counters["stats"]["unique_graphs"]
    calls = [(torch.ones(rows, 8),) for rows in range(4, 16)] + [(X.T.contiguous().T,), (X, 3.0)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(torch.equal(model(*args), original(*args)) for args in calls)
    assert [(each.filename, "[4, 8]" in str(each.message)) for each in caught] == [(__file__, True)]
    assert folder.stats() == {"hits": 0, "misses": {"inputs": len(calls)}}
    assert counters["stats"]["unique_graphs"] == traces


def test_gradients_come_from_the_original_code(patched):
    folder, model, original = patched()
    with torch.enable_grad():
        for each in (model, original):
            each(X).sum().backward()
        assert torch.equal(model.layer.weight.grad, original.layer.weight.grad)
        model.requires_grad_(False)
        assert model(X.clone().requires_grad_()).requires_grad
        assert kernel_calls(folder) == 0
        model(X)
    assert folder.stats() == {"hits": 1, "misses": {"gradients": 2}}


def test_a_tensor_that_is_no_parameter_gets_its_gradient(patched):
    source = MODEL.replace("* scale", "* self.gain").replace(".eval()", ".eval(); self.gain = torch.ones(4)")
    folder, model, _ = patched(source)
    model.requires_grad_(False).gain.requires_grad_()
    with torch.enable_grad():
        assert model(X).requires_grad
    assert folder.stats() == {"hits": 0, "misses": {"gradients": 1}}


def test_training_autocast_and_transforms_run_the_original_code(patched):
    folder, model, original = patched()
    with torch.autocast("cpu"):
        assert model(X).dtype == torch.bfloat16
    assert torch.equal(torch.vmap(model)(X[None])[0], torch.vmap(original)(X[None])[0])
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(X), original(X))
    outputs = []
    for each in (model, original):
        each.train()(X)
        torch.manual_seed(0)
        outputs.append(each(X))
    assert torch.equal(*outputs)
    assert folder.stats() == {"hits": 0, "misses": {"autocast": 1, "transform": 1, "training": 2}}


def test_hooks_added_later_run(patched):
    folder, model, original = patched()
    model(X)
    with model.layer.register_forward_hook(lambda module, args, output: output * 0):
        assert not model(X).any()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, args, output: output * 0 + 1):
        assert (model(X) == 1).all()
    with model.register_forward_hook(lambda module, args, output: -output):
        assert torch.equal(model(X), -original(X))
    assert folder.stats() == {"hits": 2, "misses": {"hooks": 2}}
    original.layer.register_forward_hook(lambda module, args, output: output * 0)
    assert not folder.apply(original)(X).any()


def test_hooks_that_the_model_came_with_are_traced(patched):
    hook = ".eval(); self.layer.register_forward_hook(lambda module, args, out: out + 1)"
    folder, model, original = patched(MODEL.replace(".eval()", hook))
    assert torch.equal(model(X), original(X))
    assert folder.stats() == {"hits": 1, "misses": {}}


def test_a_changed_model_is_a_miss(patched):
    folder, model, original = patched()
    model(X)
    model.drop = original.drop = torch.nn.ReLU().eval()
    assert torch.equal(model(X), original(X))
    assert folder.stats() == {"hits": 1, "misses": {"graph": 1}}


def test_only_an_unseen_branch_is_a_miss(patched):
    def leave_the_first_graph(kernels):
        first, *rest = kernels
        return {"kernels": {name: kernels[name] for name in rest}, "plain_graphs": [first[6:-3]]}

    folder, model, original = patched(BRANCHING, leave_the_first_graph)
    assert torch.equal(model(X), original(X))
    assert folder.stats() == {"hits": 1, "misses": {}}
    assert torch.equal(model(X - 9), original(X - 9))
    assert folder.stats() == {"hits": 1, "misses": {"graph": 1}}


def test_another_processor_is_a_miss(patched):
    other = HARDWARE.model_copy(update={"vector_isa": "OTHER"})
    folder, model, original = patched(MODEL, lambda kernels: {"kernels": kernels, "hardware": other})
    assert torch.equal(model(X), original(X))
    assert folder.stats() == {"hits": 0, "misses": {"cpu": 1}}


def test_no_compiler_is_a_miss(patched, monkeypatch, tmp_path):
    folder, model, original = patched()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with pytest.warns(UserWarning, match=r"no C\+\+ compiler"):
        assert torch.equal(model(X), original(X))
    assert folder.stats() == {"hits": 0, "misses": {"build": 1}}


def test_the_switches(patched, monkeypatch):
    folder, model, original = patched()
    monkeypatch.setenv("AUTOKERNEL_STRICT", "1")
    model(X)
    with pytest.raises(RuntimeError, match="inputs"):
        model(X[:2])
    with pytest.raises(RuntimeError, match="training"):
        model.train()(X)
    monkeypatch.setenv("AUTOKERNEL_DISABLE", "1")
    assert torch.equal(model.eval()(X), original(X))
    assert kernel_calls(folder) == 1


def test_threads_may_share_the_very_first_call(patched):
    folder, model, original = patched()
    together = threading.Barrier(3)

    def work(shift):
        together.wait()
        with torch.no_grad():
            return all(torch.equal(model(X + shift), original(X + shift)) for _ in range(20))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))
    assert folder.stats() == {"hits": 60, "misses": {}}
