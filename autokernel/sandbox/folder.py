"""The one folder that a contained worker writes in. Whatever it caches there ends with it."""

import getpass
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

_LOCKS = "AUTOKERNEL_LOCK_DIR"


def lock_folder() -> Path:
    """Shared by all of this user's processes, contained or not."""
    folder = Path(os.environ.get(_LOCKS) or Path(tempfile.gettempdir(), f"autokernel-locks-{os.getuid()}"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def build_cache(folder: Path) -> Path:
    return folder / "cache" / "autokernel" / "build"


def user_build_cache(environment: Mapping[str, str] = os.environ) -> Path:
    """Where the user's own processes keep what they have built, found without importing torch."""
    return (
        Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "autokernel" / "build"
    )


def inductor_cache() -> Path:
    """Torch's default place, found without importing it. Precompiled headers go there whatever is set."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir()).resolve() / f"torchinductor_{user}"


def lasting_caches() -> list[Path]:
    """Those that are autokernel's alone. Inductor's own is shared with the user's other programs."""
    return [user_build_cache(), _contained(user_build_cache()), _contained(inductor_cache())]


def _contained(cache: Path) -> Path:
    return cache.with_name(f"{cache.name}-contained")


def keep_caches(folder: Path, environment: Mapping[str, str]) -> dict[Path, Path]:
    """Where a furnished worker's compilers write, and the lasting folder to mount at each of those places.

    Only contained workers read the lasting folders, so what a candidate leaves there never runs outside.
    """
    inductor, built = inductor_cache(), user_build_cache(environment)
    (folder / "tmp" / inductor.name).symlink_to(inductor)
    mounts = {inductor: _contained(inductor), build_cache(folder): _contained(built)}
    for path in (inductor, *mounts.values()):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return mounts


def furnish(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Links to what the user's own processes have cached, and returns the variables that lead there."""
    built = user_build_cache(environment)
    cache = built.parents[1]
    triton = Path(environment.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache").absolute()
    whole_cubins = (cubin.parent for cubin in built.glob("*-sm_*/kernel.cubin"))
    _link([*built.glob("*.*"), *whole_cubins], build_cache(folder))
    _link((entry for entry in cache.glob("*") if entry.name != "autokernel"), folder / "cache")
    _link({helper.parent for helper in triton.glob("*/cuda_utils*.so")}, folder / "triton")
    for name in ("tmp", "shm"):
        (folder / name).mkdir()
    places = {
        "TMPDIR": "tmp",
        "XDG_CACHE_HOME": "cache",
        "TRITON_CACHE_DIR": "triton",
        "TORCHINDUCTOR_CACHE_DIR": "inductor",
        "TORCH_EXTENSIONS_DIR": "extensions",
        "CUDA_CACHE_PATH": "cuda",
        "HF_MODULES_CACHE": "modules",
    }
    return {
        **{variable: str(folder / name) for variable, name in places.items()},
        _LOCKS: str(lock_folder()),
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def _link(entries: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for entry in entries:
        (folder / entry.name).symlink_to(entry)
