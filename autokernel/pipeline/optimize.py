"""Starts a session, or goes on with one."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from autokernel.core.errors import MachineError, SetupError
from autokernel.core.evaluation import Backend
from autokernel.core.events import Budget, Budgeted, Started
from autokernel.core.progress import Progress
from autokernel.core.settings import EXTERNAL, Settings
from autokernel.executor.interface import Executor
from autokernel.pipeline import identity, stages
from autokernel.pipeline.device_jobs import DeviceJobs
from autokernel.pipeline.session import Session
from autokernel.pipeline.setup import announce, connect_llms, require_file, with_backends
from autokernel.pipeline.status import Status, describe
from autokernel.sandbox.worker import WorkerError
from autokernel.search.budget import first_limits, raised_limits, require_sensible
from autokernel.store.disk import DiskFullError, require_room
from autokernel.store.folder import SessionFolder, latest, set_latest
from autokernel.store.log import Log

_EXTERNAL_MINUTES = 60.0  # the wait for a reply counts, and a person's takes long


def optimize(
    settings: Settings,
    backends: Sequence[Backend],
    given: Budget,
    path: Path | None,
    executor: Executor,
    progress: Progress,
) -> Status:
    """Runs a new session in the folder `path`, or in the user's state folder. No `backends` means auto."""
    require_sensible(given)
    require_file(settings.model_path)
    llms = connect_llms(settings, given)
    settings = with_backends(settings, backends, executor)
    jobs = DeviceJobs(executor, settings)
    if settings.llm == EXTERNAL and not (given.minutes or given.candidates):
        given = Budget(minutes=_EXTERNAL_MINUTES)
    limits = first_limits(given, paid=llms.priced)
    folder = SessionFolder.make(path, settings.model_path)
    with _writing(folder, progress, create=True) as log:
        if log.events():
            raise SetupError(
                f"{folder.path} already holds a session. Give --session another folder, or go on with it: "
                + folder.command("resume")
            )
        log.append(Started(settings=settings), Budgeted(limits=limits))
        session, previous = Session(folder, log), latest()
        set_latest(folder.path)
        progress.note(f"Session: {folder.path}")
        announce(settings, limits, executor, progress)
        try:
            stages.measure(session, jobs)
        except SetupError as error:
            if not isinstance(error, MachineError):
                require_room(folder.path, str(error))
                # The model file is at fault. Once it is mended, the same command should work.
                folder.discard()
                set_latest(previous)
            raise
        stages.carry_on(session, jobs, llms, progress)
        return describe(session, running=False)


def resume(path: Path | None, given: Budget, executor: Executor, progress: Progress) -> Status:
    """Goes on with the given session or the latest, and adds `given` to its budgets."""
    require_sensible(given)
    folder = SessionFolder.find(path)
    with _writing(folder, progress) as log:
        session = Session(folder, log)
        progress.note(f"Session: {folder.path}")
        idle = session.finished is not None and given == Budget()
        if idle and identity.patch_is_applied(session):
            progress.note("The session has finished, and its patch is applied to the model.")
            return describe(session, running=False)
        if not idle:
            require_room(folder.path)
        require_file(session.settings.model_path)
        llms = None if idle else connect_llms(session.settings, given)
        jobs = DeviceJobs(executor, session.settings, session.profile.hardware if session.profile else None)
        needs_profile = _check_model(session, jobs, progress)
        if idle and not needs_profile:
            progress.note("The session has finished. To search on, add --minutes or --candidates.")
            return describe(session, running=False)
        llms = llms or connect_llms(session.settings, given)
        set_latest(folder.path)
        if given != Budget():
            session.record(
                Budgeted(limits=raised_limits(session.scheduler.limits, session.ledger.spent, given))
            )
        announce(session.settings, session.scheduler.limits, executor, progress)
        if needs_profile:
            stages.measure(session, jobs)
        stages.carry_on(session, jobs, llms, progress)
        return describe(session, running=False)


def _check_model(session: Session, jobs: DeviceJobs, progress: Progress) -> bool:
    """Refuses a model that has changed. Returns whether this hardware still needs a profile."""
    if session.profile is None:
        return True
    identity.require_same_sources(session)
    with progress.step("Checking that the model is unchanged"):
        model, hardware = jobs.identify()
    identity.require_same_weights(session, model)
    if hardware != session.profile.hardware:
        before = dict(session.profile.hardware)
        changes = ", ".join(f"{key}: {before[key]} -> {now}" for key, now in hardware if now != before[key])
        progress.note(f"The hardware has changed ({changes}), so everything is measured again.")
    return hardware != session.profile.hardware


@contextmanager
def _writing(folder: SessionFolder, progress: Progress, *, create: bool = False) -> Iterator[Log]:
    """Holds the session's lock, and finds out whether a failure was really a full disk."""
    try:
        with folder.locked(), closing(Log(folder.log_path, create=create)) as log:
            yield log
    except DiskFullError:
        raise
    except (KeyboardInterrupt, MachineError):
        progress.note(f"Finished work is kept. To go on: {folder.command('resume')}")
        raise
    except (SetupError, OSError, WorkerError) as error:
        if folder.path.exists():
            require_room(folder.path, str(error))
        raise
