"""The stages of a run. Each one looks at the session, and does only what is still to do."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import as_completed

from autokernel.core.events import Assembled, Evaluated, Finished, Probed, Profiled, Raced
from autokernel.core.profile import Hotspot
from autokernel.core.progress import Progress
from autokernel.core.record import digest
from autokernel.executor.interface import Executor
from autokernel.patch.edit import edited_source
from autokernel.pipeline.assemble import Elite
from autokernel.pipeline.device_jobs import DeviceJobs
from autokernel.pipeline.identity import require_same_sources
from autokernel.pipeline.memory import recall, remember
from autokernel.pipeline.searching import Search
from autokernel.pipeline.session import Session
from autokernel.pipeline.setup import Llms, announce_profile
from autokernel.search.candidate import Candidate
from autokernel.search.choice import timed_elites
from autokernel.store.disk import DiskFullError, mentions_full_disk, require_room


def measure(session: Session, jobs: DeviceJobs) -> None:
    """Profiles the model on this hardware."""
    patched_model = digest(edited_source(session.settings.model_path))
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


def carry_on(session: Session, jobs: DeviceJobs, llms: Llms, progress: Progress) -> None:
    """Everything after the profile."""
    assert session.profile is not None
    announce_profile(session.profile, progress)
    if llms.probe_dollars:
        session.record(Probed(dollars=llms.probe_dollars))
    _verify_again(session, jobs.executor, progress)
    if session.settings.memory:
        recall(session, progress)
    try:
        with progress.step("Searching"):
            Search(session, jobs.executor, llms.clients, progress).run()
    finally:
        if session.settings.memory:  # after Ctrl-C too: the winners are paid for
            remember(session, progress)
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
    candidates = session.ledger.unverified()
    if not candidates:
        return
    with progress.step(f"Checking and timing {len(candidates)} candidates on this hardware"):
        while candidates:
            batch, candidates = candidates[: executor.slots], candidates[executor.slots :]
            submitted = {
                executor.evaluate(session.problem(c.request.hotspot), session.log.get(c.draft.source)): c
                for c in batch
            }
            for future in as_completed(submitted):
                hotspot = session.ledger.fronts[submitted[future].request.hotspot].hotspot
                evaluation = future.result().beside_floor(hotspot.floor_ms)
                if evaluation.rejected:
                    require_room(session.folder.path, evaluation.reason)
                session.record(Evaluated(number=submitted[future].number, evaluation=evaluation))


def assemble(
    session: Session,
    jobs: DeviceJobs,
    elites: Mapping[str, Sequence[Candidate]],
    pinned: Collection[int] = (),
) -> dict[str, str]:
    """The kernel files of the best set that has the `pinned` candidates."""

    def offered(candidate: Candidate) -> Elite:
        assert candidate.evaluation and candidate.evaluation.timing
        source = session.log.get(candidate.draft.source)
        return Elite(source, candidate.evaluation.timing, candidate.number in pinned)

    assert session.profile is not None
    hotspots = tuple(map(session.located, session.profile.hotspots))
    profile = session.profile.model_copy(update={"hotspots": hotspots})
    return jobs.assemble(profile, {hotspot: list(map(offered, found)) for hotspot, found in elites.items()})


def _assemble(session: Session, jobs: DeviceJobs) -> None:
    elites = timed_elites(session.ledger)
    numbers = {elite.number for found in elites.values() for elite in found}
    if not numbers or (session.assembled and session.assembled.elites == numbers):
        return
    files = assemble(session, jobs, elites)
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
