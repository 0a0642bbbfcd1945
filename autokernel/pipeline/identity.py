"""A session's findings hold only for the model that it started with."""

from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.profile import ModelIdentity
from autokernel.core.record import digest
from autokernel.patch.edit import edited_source
from autokernel.patch.folder import folder_name
from autokernel.pipeline.session import Session


def require_same_sources(session: Session) -> None:
    if changed := _changed_sources(session):
        names = ", ".join(f"{path}{'' if path.is_file() else ' (missing)'}" for path in changed)
        raise SetupError(
            f"The model's source has changed since the session started: {names}. "
            "Restore it, or start a new session with autokernel optimize."
        )


def require_same_weights(session: Session, model: ModelIdentity) -> None:
    if session.profile and model.weights != session.profile.identity.weights:
        raise SetupError(
            f"The weights of {session.settings.model_path} have changed since the session started. "
            "Restore them, or start a new session with autokernel optimize."
        )


def patch_is_applied(session: Session) -> bool:
    """Whether the model's files differ from the session's by exactly its result."""
    model_path = session.settings.model_path
    if session.result is None or _changed_sources(session):
        return False
    folder = model_path.with_name(folder_name(model_path))
    expected = {folder / name: stored for name, stored in session.result.files.items()}
    expected[model_path] = session.patched_model or ""
    return all(_file_digest(path) == stored for path, stored in expected.items())


def _changed_sources(session: Session) -> list[Path]:
    sources = session.profile.identity.sources if session.profile else {}
    paths = {
        (session.settings.model_path.parent / name).resolve(): stored for name, stored in sources.items()
    }
    changed = [path for path, stored in paths.items() if _file_digest(path) != stored]
    return [path for path in changed if not _differs_only_by_a_patch(session, path)]


def _differs_only_by_a_patch(session: Session, path: Path) -> bool:
    """Applying or undoing a patch leaves the original model as it was."""
    try:
        return path == session.settings.model_path and digest(edited_source(path)) == session.patched_model
    except SetupError:
        return False


def _file_digest(path: Path) -> str | None:
    return digest(path.read_bytes()) if path.is_file() else None
