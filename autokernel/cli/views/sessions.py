"""Sessions, and the disk that they take."""

from collections.abc import Sequence

from autokernel.cli.console import make_console, say
from autokernel.cli.views.printing import print_json
from autokernel.core.race import tell_bytes
from autokernel.pipeline.housekeeping import Freed, Listed


def show_sessions(sessions: Sequence[Listed], cache_bytes: int, as_json: bool) -> None:
    if as_json:
        listed = [each.model_dump(mode="json") for each in sessions]
        return print_json(sessions=listed, cache_bytes=cache_bytes)
    console = make_console()
    # Not a table, which would fold a folder's path so that it cannot be copied.
    width = max((len(each.model.name) for each in sessions if each.model), default=1)
    for each in sessions:
        speedup = f"{each.speedup:.2f}x" if each.speedup else "-"
        facts = f"{each.changed:%Y-%m-%d %H:%M}  {each.state:<10} {speedup:>6} {tell_bytes(each.bytes):>13}"
        say(console, f"{facts}  {each.model.name if each.model else '-':<{width}}  {each.session}")
    total = tell_bytes(sum(each.bytes for each in sessions))
    say(console, f"Sessions: {len(sessions)}, {total}. Build cache: {tell_bytes(cache_bytes)}.", "bold")
    if sessions or cache_bytes:
        say(
            console, "To free the disk: autokernel sessions --remove DIR, or --remove --all, or --clear-cache"
        )


def show_freed(freed: Freed, as_json: bool) -> None:
    if as_json:
        return print_json(**freed.model_dump(mode="json"))
    console = make_console()
    for path in freed.removed:
        say(console, f"Removed {path}")
    for path, reason in freed.kept.items():
        say(console, f"Kept {path}: {reason}")
    say(console, f"Freed {tell_bytes(freed.bytes)}.", "bold")
