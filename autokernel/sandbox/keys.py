"""Where keys are usually kept, so that candidates are not shown them."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

_SECRET_NAME = re.compile(
    r"KEY|TOKEN(?!IZER|S)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|AUTH(?!OR\b|OR_)|HEADERS|WEBHOOK"
    r"|(^|_)(PASS|PAT|DSN|JWT|BEARER)($|_)",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"://[^/\s]+@|PRIVATE KEY|^(sk-|hf_|gh[pos]_|github_pat_|AKIA|AIza)[\w-]{16,}$")
_SECRET_FILE = re.compile(
    r"(^|[._-])(secrets?|credentials?|passwords?|api[_-]?keys?)([._-]|$)|^(id_[a-z0-9]+|token(\.txt)?)$"
    r"|\.(env|pem|key|p12|pfx)$",
    re.IGNORECASE,
)
_SEARCHED_BYTES = 1 << 20
_SHORTEST_KEY = 16
_IN_HOME = (
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".config", ".password-store", ".ray"),
    *(".anthropic", ".claude", ".codex", ".gemini", ".cursor", ".kaggle", ".huggingface", ".mozilla"),
    *(".local/share/keyrings", ".local/share/fish", ".cargo/credentials.toml", ".m2/settings.xml"),
)


def environment_without_secrets(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if not _SECRET_NAME.search(name) and not _SECRET_VALUE.search(value)
    }


def holds_a_key(file: Path) -> bool:
    """By its name, or because it spells out a secret of this process's environment."""
    if file.suffix != ".py" and _SECRET_FILE.search(file.name):
        return True
    secrets = [os.environ[name] for name in os.environ.keys() - environment_without_secrets().keys()]
    with file.open("rb") as opened:
        start = opened.read(_SEARCHED_BYTES)
    keys = [secret for secret in secrets if len(secret) >= _SHORTEST_KEY and not os.path.isabs(secret)]
    return any(os.fsencode(key) in start for key in keys)


def key_files(projects: Iterable[Path]) -> list[Path]:
    """The files and folders to hide, short of any that holds Python or one of `projects`."""
    home = Path.home()
    needed = [path.resolve() for path in (*projects, Path(sys.prefix), Path(sys.base_prefix))]
    hub = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "huggingface")
    hubs = (hub, home / ".cache/huggingface", Path(os.environ.get("HF_HOME") or hub))
    folders = {folder for path in needed for folder in (path, *path.parents)}
    places = [
        *(home / name for name in _IN_HOME),
        *filter(os.path.isfile, home.glob(".*")),  # shell profiles and histories, .netrc, .pypirc
        *(folder / name for folder in hubs for name in ("token", "stored_tokens")),
        *(folder / name for folder in folders for name in (".env", ".env.local", ".envrc", ".git/config")),
        *(Path(value) for name, value in os.environ.items() if _SECRET_NAME.search(name) and _is_file(value)),
    ]
    found = {path.resolve() for path in places if os.path.isdir(path) or os.path.isfile(path)}
    return sorted(found - folders)


def _is_file(text: str) -> bool:
    return os.path.isabs(text) and os.path.isfile(text)
