"""A tiny model file, and kernel files for it that need no search."""

import made_up
import torch

from autokernel.capture.model_file import ModelFile
from autokernel.core.profile import Hardware, Placement
from autokernel.patch.folder import folder_files
from autokernel.runtime.entry import trace
from autokernel.runtime.fingerprint import call_signature, fingerprint

HARDWARE = Hardware(
    device="cpu",
    name="test",
    vector_isa=torch.backends.cpu.get_cpu_capability(),
    threads=torch.get_num_threads(),
    torch_version=str(torch.__version__),
)

MODEL = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 4)
        self.drop = torch.nn.Dropout(0.5).eval()

    def forward(self, x, scale=2.0):
        return torch.tanh(self.drop(self.layer(x))) * scale


def get_inputs():
    return [torch.randn(3, 8)]
"""

_GRAPH_FILE = """\
import torch

calls = []
{code}

def load():
    def run(*args):
        calls.append(1)
        return tuple({result} for out in forward(None, *args))

    return run
"""


def traced_graphs(model, *inputs):
    """Python source by fingerprint, in the order in which the graphs ran."""
    graphs = {}

    def backend(graph_module, example_inputs):
        graphs[fingerprint(graph_module, example_inputs)] = graph_module.code
        return graph_module.forward

    trace(model, backend)(*inputs)
    return graphs


def kernel_files(model_path, result="out"):
    """Each graph's own code stands in for its kernels. `result` can spoil every output."""
    file = ModelFile(model_path)
    with torch.no_grad():
        graphs = traced_graphs(file.build(), *file.inputs())
    return {f"graph_{name}.py": _GRAPH_FILE.format(code=code, result=result) for name, code in graphs.items()}


def profile_of(model_path, hardware=HARDWARE, placement=None):
    signature = call_signature(ModelFile(model_path, placement).inputs(), {})
    known = {"hardware": hardware, "signature": signature, "placement": placement or Placement()}
    return made_up.profile().model_copy(update=known)


def whole_folder(model_path, kernels=None, hardware=HARDWARE, plain_graphs=()):
    return folder_files(
        model_path, profile_of(model_path, hardware), kernels or kernel_files(model_path), plain_graphs
    )


def write_model(folder, source=MODEL, name="model.py"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
    return folder / name
