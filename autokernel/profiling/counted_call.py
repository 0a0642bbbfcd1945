"""The program that runs under Nsight Compute. Only one warm call of the candidate is profiled."""

import sys
from pathlib import Path

import torch

from autokernel.capture.model_file import ModelFile, import_file
from autokernel.core.problem import Problem
from autokernel.harness.cases import EXAMPLE
from autokernel.harness.examples import Examples
from autokernel.harness.gpu_lock import exclusive, shared
from autokernel.harness.memory import moved


def main(folder: Path) -> None:
    problem = Problem.model_validate_json((folder / "problem.json").read_bytes())
    device = torch.device(problem.device or "cuda")
    torch.cuda.set_device(device.index or 0)
    file = ModelFile(problem.path)
    examples = Examples(problem, file, seed=0)
    state = examples.states(file.build())[False]
    model = import_file(folder / "candidate.py").ModelNew(*file.init_inputs()).eval()
    with shared(device):
        model.to(device).load_state_dict(state, strict=False)
        # Both are moved here, so that no copy is among the launches, and a call may write to its own.
        warming, counted = (moved(examples.draw(EXAMPLE)[1], device) for _ in range(2))
        model(*warming)  # builds, tunes and packs
        torch.cuda.synchronize()
        with exclusive(device), torch.cuda.profiler.profile():
            model(*counted)
            torch.cuda.synchronize()


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
