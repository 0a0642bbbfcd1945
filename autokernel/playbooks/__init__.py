"""What a coder is told about each back end."""

from importlib import resources

from autokernel.core.evaluation import Backend


def contract(backend: Backend) -> str:
    """The candidate format, and the building blocks of `backend`, as Markdown."""
    pages = (resources.files(__name__) / f"{name}.md" for name in ("candidate", backend))
    return "\n".join(page.read_text(encoding="utf-8") for page in pages)
