"""The stages of a run. Each one looks at the session, and does only what is still to do."""

import shutil

from autokernel.core.events import Assembled, Evaluated, Finished, Profiled, Raced
from autokernel.core.profile import Hotspot
from autokernel.core.progress import Progress
from autokernel.core.record import digest
from autokernel.executor.interface import Executor
from autokernel.llm.client import Client
from autokernel.patch.edit import edited_source
from autokernel.pipeline.assemble import Elite
from autokernel.pipeline.device_jobs import DeviceJobs
from autokernel.pipeline.identity import require_same_sources
from autokernel.pipeline.searching import Search, evaluate
from autokernel.pipeline.session import Session
from autokernel.pipeline.setup import announce_profile
from autokernel.store.disk import DiskFullError, mentions_full_disk, require_room


def measure(session: Session, jobs: DeviceJobs) -> None:
    """Profiles the model on this hardware."""
    patched_model = digest(edited_source(session.settings.model_path))  # refuses a patched model
    home = session.folder.problems_path
    folder = home / str(session.profiles)
    shutil.rmtree(folder, ignore_errors=True)  # what a killed capture left
    folder.mkdir(parents=True)
    profile = jobs.profile(folder)
    require_room(session.folder.path, " ".join(profile.notes))

    def portable(hotspot: Hotspot) -> Hotspot:
        inside = hotspot.problem.folder.relative_to(session.folder.path)
        return hotspot.model_copy(update={"problem": hotspot.problem.model_copy(update={"folder": inside})})

    profile = profile.model_copy(update={"hotspots": tuple(map(portable, profile.hotspots))})
    session.record(Profiled(profile=profile, patched_model=patched_model))
    for older in set(home.iterdir()) - {folder}:
        shutil.rmtree(older, ignore_errors=True)


def carry_on(session: Session, jobs: DeviceJobs, client: Client | None, progress: Progress) -> None:
    """Everything after the profile."""
    assert session.profile is not None
    announce_profile(session.profile, progress)
    _verify_again(session, jobs.executor, progress)
    with progress.step("Searching"):
        Search(session, jobs.executor, client, progress).run()
    reason = session.scheduler.why_over()
    progress.note(f"The search is over: {reason}.")
    require_same_sources(session)
    _assemble(session, jobs)
    if session.awaits_race:
        _race(session, jobs)
    elif session.result:
        progress.note("The best kernels are the same as before, so the last result stands.")
    session.record(Finished(reason=reason))


def _verify_again(session: Session, executor: Executor, progress: Progress) -> None:
    if candidates := session.ledger.unverified():
        with progress.step(f"Checking and timing {len(candidates)} candidates on this hardware"):
            for candidate in candidates:
                evaluation = evaluate(session, executor, candidate.request.hotspot, candidate.draft.source)
                session.record(Evaluated(number=candidate.request.number, evaluation=evaluation))


def _assemble(session: Session, jobs: DeviceJobs) -> None:
    assert session.profile is not None
    ledger = session.ledger
    elites: dict[str, list[Elite]] = {}
    numbers = set()
    for hotspot, front in ledger.fronts.items():
        for number, evaluation in front.archive.elites:
            if evaluation.timing:
                source = session.log.get(ledger.candidates[number].draft.source)
                elites.setdefault(hotspot, []).append(Elite(source, evaluation.timing))
                numbers.add(number)
    if not numbers or (session.assembled and session.assembled.elites == numbers):
        return
    hotspots = tuple(map(session.located, session.profile.hotspots))
    profile = session.profile.model_copy(update={"hotspots": hotspots})
    files = jobs.assemble(profile, elites)
    require_room(session.folder.path)
    session.record(Assembled(elites=frozenset(numbers), kernel_files=session.store_files(files)))


def _race(session: Session, jobs: DeviceJobs) -> None:
    assert session.profile is not None and session.assembled is not None
    kernel_files = session.load_files(session.assembled.kernel_files)
    verdict, files = jobs.judge(session.profile, kernel_files)
    # A full disk must neither fail the kernels nor take a baseline out of their way.
    failures = " ".join([verdict.reason, *(verdict.race.skipped.values() if verdict.race else ())])
    require_room(session.folder.path, failures)
    if mentions_full_disk(failures):
        raise DiskFullError(
            f"A disk was full during the race. Run it again: {session.folder.command('resume')}"
        )
    session.record(Raced(verdict=verdict, files=session.store_files(files)))
