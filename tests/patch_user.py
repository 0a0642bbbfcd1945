"""Loads patched model files in every usual way, without autokernel. Prints those whose kernels ran."""

import importlib
import importlib.util
import os
import runpy
import sys
from pathlib import Path

import torch

sys.modules["autokernel"] = None
os.environ["AUTOKERNEL_STRICT"] = "1"
root = Path(sys.argv[1])


def by_path(folder):
    spec = importlib.util.spec_from_file_location("model", root / folder / "model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def use(name, namespace):
    model = namespace.get("model") or namespace["Model"]()
    inputs = namespace["get_inputs"]()
    with torch.no_grad():
        assert torch.equal(model(*inputs), type(model).forward(model, *inputs))
    if model.forward.kernels.stats()["hits"]:
        print(name)


sys.path += [str(root), str(root / "imported"), str(root / "sibling")]
use("imported", vars(importlib.import_module("model")))
assert importlib.import_module("model_kernels").stats()["hits"] == 1
use("package", vars(importlib.import_module("package.model")))
assert importlib.import_module("package.model_kernels").stats()["hits"] == 1
use("by_runpy", runpy.run_path(str(root / "by_runpy" / "model.py")))
use("script", runpy.run_path(str(root / "script" / "model.py"), run_name="__main__"))
for folder in ("by_path", "factory", "sibling"):
    use(folder, by_path(folder))
assert "forward" not in vars(importlib.import_module("borrowed_net").Model())
