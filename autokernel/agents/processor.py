"""What a coder should know about this machine's processor, beyond what a profile records."""

import functools
import re
from pathlib import Path

_CPU = Path("/sys/devices/system/cpu/cpu0")
_TELLING_FLAGS = re.compile(r"avx2|fma|f16c|avx512(f|dq|bw|vl|_?vnni|_bf16|_fp16)|amx_\w+|asimd|sve2?|bf16")


@functools.cache
def describe_processor() -> tuple[str, ...]:
    """One line per fact that the system tells."""
    facts = []
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", _read(Path("/proc/cpuinfo")).split("\n\n")[0], re.MULTILINE))
    if "vendor_id" in info:
        facts.append(f"{info['vendor_id']}, family {info.get('cpu family')}, model {info.get('model')}")
    flags = (info.get("flags") or info.get("Features", "")).split()
    if telling := [flag for flag in flags if _TELLING_FLAGS.fullmatch(flag)]:
        facts.append(f"Extensions: {' '.join(telling)}")
    siblings = _read(_CPU / "topology/thread_siblings_list")
    if siblings and not siblings.isdigit():
        facts.append("Two or more hardware threads share each core")
    caches = [
        f"L{_read(cache / 'level')} {_read(cache / 'size')}iB "
        + ("per core" if _read(cache / "shared_cpu_list") == siblings else "shared")
        for cache in sorted(_CPU.glob("cache/index*"))
        if _read(cache / "type") != "Instruction" and _read(cache / "size")
    ]
    if caches:
        facts.append(f"Data caches: {', '.join(caches)}")
    return tuple(facts)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
