import pytest

from autokernel.capture.function import Function
from autokernel.capture.model_file import ModelFile
from autokernel.core.errors import SetupError

MODEL = """
import torch

def rotate(x, angles):
    return x * angles.abs().sum()

class Model(torch.nn.Module):
    def forward(self, x):
        return rotate(x, {angles})

def get_inputs():
    return [torch.randn(4)]
"""


@pytest.mark.parametrize("angles", ["torch.polar(x, x)", "x[:0]"])
def test_a_tensor_that_makes_no_problem_is_named(angles, tmp_path):
    (tmp_path / "model.py").write_text(MODEL.format(angles=angles))
    file = ModelFile(tmp_path / "model.py")
    model = file.build()
    with pytest.raises(SetupError, match="angles of rotate is an empty or complex tensor"):
        Function("model:rotate", file, model).record(lambda: file.run(model, file.inputs()), lambda: None)
