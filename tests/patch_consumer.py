"""Loads a pickled model in a fresh process without autokernel, and prints as JSON what a call did."""

import json
import os
import pickle
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch

sys.modules["autokernel"] = None
sys.path.insert(0, sys.argv[1])


def can_write():
    try:
        return bool(tempfile.gettempdir()) or os.access(sys.argv[1], os.W_OK)
    except FileNotFoundError:
        return False


report = {"root": os.getuid() == 0, "compiler": bool(shutil.which("g++")), "writes": can_write()}
with warnings.catch_warnings(record=True) as caught, torch.no_grad():
    warnings.simplefilter("always", UserWarning)
    model, ids, expected = pickle.loads(Path(sys.argv[1], "saved.pickle").read_bytes())
    torch.testing.assert_close(model(ids), expected)
stats = model.forward.kernels.stats() if "kernels" in dir(model.forward) else None
print(json.dumps(report | {"stats": stats, "warnings": [str(each.message) for each in caught]}))
