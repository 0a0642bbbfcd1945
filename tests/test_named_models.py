"""Models that come without a model file, keyword inputs, and the notes on what is left out."""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
from capture_models import capture_module
from world import run

from autokernel.capture.hub import Hub
from autokernel.capture.left_out import left_out
from autokernel.capture.model_file import ModelFile
from autokernel.capture.regions import cut_regions
from autokernel.core.errors import SetupError
from autokernel.core.profile import Placement
from autokernel.core.progress import Progress
from autokernel.pipeline import named_model

NET = """\
import torch
from .sizes import WIDTH

class Model(torch.nn.Module):
    def __init__(self, words, *, scale):
        super().__init__()
        self.table, self.scale = torch.nn.Embedding(words, WIDTH), scale

    def forward(self, ids, unused=None, *, mask):
        return self.table(ids) * mask[..., None] * self.scale
"""
LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
HALVES = {
    f"{half}coder_{name}": 2 for half in ("en", "de") for name in ("layers", "attention_heads", "ffn_dim")
}
TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    hub = SimpleNamespace(call=lambda method, *args, timeout_s: getattr(Hub(), method)(*args))
    monkeypatch.setattr(named_model, "Worker", lambda target: contextlib.nullcontext(hub))


def model_file(model, *inputs, init=None, checkpoint=None):
    return named_model.model_file(model, inputs, init, checkpoint, Progress())


def output_of(path):
    file = ModelFile(path, Placement())
    return file.run(file.build(), file.inputs())


@pytest.mark.parametrize("checkpoint", ["best one.pt", "best.safetensors"])
def test_a_class_inside_a_package_with_its_checkpoint(checkpoint):
    package = Path("mon dépôt/ranker")
    package.mkdir(parents=True)
    for name, text in {"__init__": "", "sizes": "WIDTH = 3", "model": NET}.items():
        (package / f"{name}.py").write_text(text)
    weight = torch.full((7, 3), 2.0)
    torch.save({"epoch": 3, "state_dict": {"module.table.weight": weight}}, "best one.pt")
    safetensors.torch.save_file({"table.weight": weight}, "best.safetensors")
    inputs = "mask=2x50:bool", "ids=2x50:int64:7"
    path = model_file(f"{package}/model.py", *inputs, init="7, scale=5", checkpoint=Path(checkpoint))
    assert output_of(path).shape == (2, 50, 3) and output_of(path).unique().tolist() == [0, 10]
    assert "import autokernel" not in path.read_text() and str(Path.cwd()) not in path.read_text()


def test_a_file_is_reused_but_never_overwritten():
    first = model_file("torch.nn:Linear", "2x4", init="4, 5")
    assert model_file("torch.nn:Linear", "2x4", init="4, 5") == first == Path.cwd() / "linear_model.py"
    second = model_file("torch.nn:Linear", "3x4", init="4, 5")
    assert [output_of(path).shape for path in (first, second)] == [(2, 5), (3, 5)]


@pytest.mark.parametrize(
    ("kind", "settings", "given", "shapes"),
    [
        ("BertModel", {**LAYERS, "vocab_size": 9}, ["2x5"], {"input_ids": (2, 5), "attention_mask": (2, 5)}),
        ("ViTModel", {**LAYERS, "image_size": 32}, [], {"pixel_values": (1, 3, 32, 32)}),
        (
            "WhisperForConditionalGeneration",
            {**HALVES, **TOKENS, "d_model": 8, "vocab_size": 9, "max_source_positions": 6},
            ["decoder_input_ids=1x3"],
            {"input_features": (1, 80, 12), "decoder_input_ids": (1, 3)},
        ),
    ],
)
def test_a_hub_models_inputs_come_from_its_configuration(kind, settings, given, shapes):
    kind = getattr(transformers, kind)
    original = kind(kind.config_class(**settings)).eval()
    original.save_pretrained("tiny")
    path = model_file("hf:tiny", *given)
    inputs = ModelFile(path).module.get_inputs()
    assert {name: x.shape for name, x in inputs.items() if torch.is_tensor(x)} == shapes
    file = ModelFile(path, Placement())
    expected = original(**dict(zip(file.keywords, file.inputs(), strict=True)))
    torch.testing.assert_close(output_of(path)[0], expected[0])


def test_init_replaces_a_hub_models_own_arguments(tmp_path, monkeypatch):
    transformers.BertModel(transformers.BertConfig(**LAYERS, vocab_size=9)).save_pretrained("tiny")
    monkeypatch.setenv("HOME", str(tmp_path))
    path = model_file("hf:~/tiny", "1x4", init="False, dtype='float64'")  # False: no pooler
    output = output_of(path)
    assert path.name == "tiny_model.py"
    assert output.last_hidden_state.dtype == torch.float64 and output.pooler_output is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["torch.nn:ReLU"], "one --input for each"),
        (["torch.nn:", "--input", "2"], "package.module:Name"),
        (["absent.py:Net", "--input", "2"], "absent.py is not a file"),
        (["torch.nn:ReLU", "--input", "2x0"], "is not [NAME=]SHAPE"),
        (["torch.nn:ReLU", "--input", "2:int64"], "need a bound"),
        (["torch.nn:ReLU", "--input", "2:double"], "use one of float32"),
        (["torch.nn:ReLU", "--input", "a=2", "--input", "2"], "a name of its own"),
        (["torch.nn:ReLU", "--input", "2", "--init", "width"], "literal arguments"),
        (["torch.nn:ReLU", "--input", "2", "--checkpoint", "absent.pt"], "absent.pt is not a file"),
        (["gpt2"], "folder, hf:gpt2"),
        (["timm/resnet18.a1_in1k", "--input", "2"], "folder, hf:timm/resnet18.a1_in1k"),
        (["hf:."], "no config.json"),
    ],
)
def test_a_bad_name_or_flag_is_told_and_writes_no_file(arguments, cause):
    for command in ("optimize", "profile"):
        assert cause in run(command, *arguments, code=2).stderr
    assert not list(Path().iterdir())


def test_a_reference_for_one_kernel_takes_no_keywords():
    with pytest.raises(SetupError, match="Return a list"):
        ModelFile(model_file("torch.nn:ReLU", "input=2")).inputs()


def test_what_no_kernel_can_replace_is_named():
    @torch.library.custom_op("named_models::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)

    class Awkward(torch.nn.Module):
        def forward(self, x):
            y = twice(x).relu() + torch.rand_like(x) + torch.fft.fft(x).abs()
            return y.tanh() if y.sum() > 0 else y.sin()

    graphs, _ = capture_module(Awkward(), torch.randn(2, 4))
    regions = [region.occurrence() for graph in graphs for region in cut_regions(graph)]
    branch, custom, draws, complex_ = left_out(graphs, regions)
    assert "test_named_models.py" in branch and "a branch on data" in branch
    assert "named_models.twice" in custom and "rand_like" in draws and "fft" in complex_
    assert "relu" not in complex_
