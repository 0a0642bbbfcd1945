"""Exports other elites than the fastest. They are checked and raced anew; the session is unchanged."""

from collections.abc import Collection
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.progress import Progress
from autokernel.executor.interface import Executor
from autokernel.patch.kernel_files import kernel_path
from autokernel.pipeline import stages
from autokernel.pipeline.device_jobs import DeviceJobs
from autokernel.pipeline.export import Export, write_if_won
from autokernel.pipeline.identity import require_same_sources, require_same_weights
from autokernel.pipeline.session import read_session
from autokernel.search.choice import timed_elites


def export_elites(
    path: Path | None,
    chosen: Collection[int],
    patch: Path | None,
    into: Path | None,
    executor: Executor,
    progress: Progress,
) -> Export:
    with read_session(path) as session:
        elites = timed_elites(session.ledger, chosen)
        assert session.profile is not None
        require_same_sources(session)
        jobs = DeviceJobs(executor, session.settings, session.profile.hardware)
        with progress.step("Checking that the model is unchanged"):
            model, hardware = jobs.identify()
        require_same_weights(session, model)
        if hardware != session.profile.hardware:
            raise SetupError(
                f"The elites were measured on other hardware. First run: {session.folder.command('resume')}"
            )
        kernel_files = stages.assemble(session, jobs, elites, chosen)
        for number in chosen:
            hotspot = session.ledger.fronts[session.ledger.candidates[number].request.hotspot].hotspot
            if kernel_path(hotspot) not in kernel_files:
                return Export(outcome=f"Candidate {number} could not be put into the whole model.")
        return write_if_won(session, *jobs.judge(session.profile, kernel_files), patch, into)
