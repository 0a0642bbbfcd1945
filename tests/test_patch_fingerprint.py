import pytest
import torch
from patch_fixtures import MODEL, traced_graphs, write_model

from autokernel.capture.model_file import ModelFile
from autokernel.runtime.fingerprint import fingerprint


def of(function, *inputs):
    return fingerprint(torch.fx.symbolic_trace(function), inputs)


def test_names_paths_weights_and_grad_modes_do_not_count(tmp_path):
    first = ModelFile(write_model(tmp_path / "a")).build()
    renamed = MODEL.replace("layer", "dense").replace("(x", "(rows").replace(" x,", " rows,")
    second = ModelFile(write_model(tmp_path / "b", renamed, "other.py")).build().requires_grad_(False)
    second.dense.weight.add_(1)
    with torch.no_grad():
        expected = traced_graphs(first, torch.randn(3, 8)).keys()
    with torch.inference_mode():
        assert traced_graphs(second, torch.randn(3, 8)).keys() == expected
    assert len(expected) == 1


def test_everything_that_changes_a_result_counts():
    x, y = torch.zeros(4, 4), torch.zeros(4, 4)
    ones, twos = torch.ones(4), torch.tensor([1.0, 1, 1, 2])
    names = [
        of(lambda a, b: a - b * 2, x, y),
        of(lambda a, b: a + b * 2, x, y),
        of(lambda a, b: b - a * 2, x, y),
        of(lambda a, b: a - b * 3, x, y),
        of(lambda a, b: a - b * 2.0, x, y),
        of(lambda a, b: a - b * 2, x, x),
        of(lambda a, b: a - b * 2, x, y.T),
        of(lambda a, b: a - b * 2, x, y[:1]),
        of(lambda a, b: a - b * 2, x, y.double()),
        of(lambda a, b: a - b * 2, x, y.to("meta")),
        of(lambda a, b: a - b * ones, x, y),
        of(lambda a, b: a - b * twos, x, y),
        of(lambda a, b: a - b[:1], x, y),
        of(lambda a, b: a - b[3:], x, y),
    ]
    torch.set_default_dtype(torch.float64)
    try:
        names.append(of(lambda a, b: a - b * 2, x, y))
    finally:
        torch.set_default_dtype(torch.float32)
    assert len(set(names)) == len(names)


class Conditional(torch.nn.Module):
    def __init__(self, other):
        super().__init__()
        self.other = other

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: self.other(x), (x,))


@pytest.mark.parametrize(("other", "equal"), [(torch.cos, True), (torch.exp, False)])
def test_subgraphs_count(other, equal):
    first, second = (traced_graphs(Conditional(each), torch.ones(2)) for each in (torch.cos, other))
    assert (first.keys() == second.keys()) == equal
