import re

import pytest
import torch

from autokernel.capture.model_file import ModelFile
from autokernel.harness import model_check
from autokernel.harness.model_check import ModelCheck
from autokernel.harness.precision import LightDispatchMode
from autokernel.runtime.entry import trace

# Tokens 2k and 2k + 1 score alike but for rounding, so every step is a near-tie.
LOOP = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(32, 16), torch.nn.Linear(16, 16)

    def forward(self, ids):
        return self.head(self.embed(ids).cumsum(1).sin()).repeat_interleave(2, -1)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, ids):
        for _ in range(3):
            logits = self.net(ids)[:, -1]
            ids = torch.cat([ids, logits.argmax(-1, keepdim=True)], 1)
            # stop
        return ids

def get_inputs():
    return [torch.randint(32, (2, 3))]
"""
WITH_STOP = LOOP.replace("# stop", "if ids.sum() < 0: break")
SAMPLING = WITH_STOP.replace("logits.argmax(-1, keepdim=True)", "logits.softmax(-1).multinomial(1)")
WITH_PREFILL = WITH_STOP.replace("range(3)", "range(2)").replace(
    "    def forward(self, ids):\n        for",
    """    def prefill(self, ids):
        return torch.cat([ids, self.net(ids)[:, -1].argmax(-1, keepdim=True)], 1)

    def forward(self, ids):
        ids = self.prefill(ids)
        for""",
)
HUGGING_FACE = """
import torch, transformers

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
        )
        self.net = transformers.LlamaForCausalLM(config)

    def forward(self, ids):
        return self.net.generate(ids, min_new_tokens=3, max_new_tokens=3, num_beams=2, pad_token_id=0)

def get_inputs():
    return [torch.randint(3, 32, (1, 4))]
"""


def load(tmp_path, source):
    (tmp_path / "model.py").write_text(source)
    file = ModelFile(tmp_path / "model.py")
    model = file.build()
    return model, ModelCheck(file, model)


def changing_logits(change, graphs):
    """A Dynamo back end that stands for a patch's kernels."""

    def backend(graph, _):
        graphs.append(graph)
        for node in graph.graph.find_nodes(op="call_method", target="repeat_interleave"):
            with graph.graph.inserting_after(node):
                changed = graph.graph.call_function(change, (node,))
            node.replace_all_uses_with(changed, lambda user, changed=changed: user is not changed)
        graph.recompile()
        return graph.forward

    return backend


def odd_by_rounding(logits):
    return torch.where(torch.arange(32) % 2 == 1, logits.nextafter(logits + 1), logits)


def slightly_hot(logits):
    return logits * 1.001


def shifted(logits):
    return logits.roll(2, -1)


@pytest.mark.parametrize(
    ("source", "change", "fault", "notes"),
    [
        (WITH_STOP, odd_by_rounding, None, r"all 12 steps.*token at \[0, 3\].*near-tie"),
        (WITH_STOP, slightly_hot, "teacher-forced logits", ""),
        (SAMPLING, slightly_hot, "teacher-forced logits", ""),
        (WITH_PREFILL, odd_by_rounding, None, r"8 of 12 steps.*token at \[0, 3\]"),
        (LOOP, odd_by_rounding, None, "0 of 12 steps.*near-tie"),
        (LOOP, shifted, "result differs", ""),
    ],
    ids=["tie", "same tokens", "sampled", "prefill", "unrolled tie", "unrolled and wrong"],
)
def test_a_generation_is_judged_by_its_logits(tmp_path, source, change, fault, notes):
    model, check = load(tmp_path, source)
    graphs = []
    traced = trace(model, changing_logits(change, graphs))
    with torch.no_grad():
        traced(*check.draws[0])
    before = len(graphs)
    found = check.fault(traced)
    assert fault in found if fault else found is None
    assert re.search(notes, " ".join(check.notes)) and len(graphs) == before


def test_a_wrong_choice_of_token_is_no_tie(tmp_path):
    model, check = load(tmp_path, SAMPLING)
    assert check.fault(model) is None
    assert "result differs" in check.fault(lambda ids: model(ids).flip(1))


@pytest.mark.parametrize("layers", ["self.net.head(x)", "self.net.head(self.net.head(x))"])
def test_a_classifier_is_no_generation(tmp_path, layers):
    forward = f"x = self.net.embed(ids).sum(1)\n        return {layers}.argmax(-1)\n        for _"
    model, check = load(tmp_path, LOOP.replace("for _", forward))
    assert check.fault(model) is None and not check.notes


def test_generate_with_beams_and_a_cache_is_checked_at_a_late_step(tmp_path):
    model, check = load(tmp_path, HUGGING_FACE)
    assert check.fault(model) is None and check.notes == ["teacher-forced logits agree at all 12 steps"]
    calls = iter(range(1000))
    model.net.lm_head.register_forward_hook(lambda _, __, out: out * (1.001 if next(calls) % 3 == 2 else 1))
    assert "within [2:3," in check.fault(model)


WIDE = """
import torch

class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(*(torch.nn.Linear(768, 768) for _ in range(6)), torch.nn.LayerNorm(768))
        self.bfloat16()

def get_inputs():
    return [torch.randn(2, 768).bfloat16()]
"""


def test_a_model_too_large_to_copy_is_checked_piece_by_piece(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(WIDE)
    file = ModelFile(tmp_path / "model.py")
    model = file.build()
    whole = ModelCheck(file, model)
    monkeypatch.setattr(model_check, "has_room_for_fp64", lambda _: False)
    storages, most = {}, []

    class Meter(LightDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.data_ptr() not in weights:
                storage = out.untyped_storage()
                storages[storage.data_ptr()] = (
                    torch.multiprocessing.reductions.StorageWeakRef(storage),
                    storage.nbytes(),
                )
            most.append(sum(size for alive, size in storages.values() if not alive.expired()))
            return out

    weights = {weight.data_ptr() for weight in model.parameters()}
    with Meter():
        pieces = ModelCheck(file, model)
    assert 768 * 768 * 8 <= max(most) < 1.1 * 768 * 768 * 8
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    for check in (whole, pieces):
        assert check.fault(model) is None
        assert "result differs" in check.fault(lambda x: model(x) * 1.1)


DEEP = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter((torch.randn(40, 128, 128) / 16).bfloat16())

    def forward(self, x, fused=False):
        for weight in self.weights:
            y = x @ weight
            x = (x.float() + y.float().sin() / 2).to(x.dtype) if fused else x + y.sin() / 2
        return x.float()

def get_inputs():
    return [torch.randn(1, 128).bfloat16() / 4]
"""


def test_a_deep_16_bit_model_may_round_in_other_places(tmp_path):
    model, check = load(tmp_path, DEEP)
    assert check.fault(lambda x: model(x, fused=True)) is None
    assert "a row is off" in check.fault(lambda x: model(x) * 1.25)
    assert "is off by nan" in check.fault(lambda x: model(x).index_fill(1, torch.tensor(5), torch.nan))
