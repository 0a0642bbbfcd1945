"""Profiles a model, outside any session."""

import tempfile
from pathlib import Path

from autokernel.core.profile import Placement, Profile
from autokernel.core.progress import Progress
from autokernel.pipeline.setup import require_file
from autokernel.profiling.profile import profile_model


def profile(model_path: Path, progress: Progress, placement: Placement) -> Profile:
    """The profile's problem files are gone when this returns."""
    require_file(model_path)
    with tempfile.TemporaryDirectory(prefix="autokernel-") as folder:
        return profile_model(model_path.resolve(), Path(folder), progress, placement)
