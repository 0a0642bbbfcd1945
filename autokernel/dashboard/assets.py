"""The scripts and the style sheet of every page."""

import re
from importlib.util import find_spec
from pathlib import Path

_STATIC = Path(__file__).with_name("static")
# The bundle's last step. It loads each kind of trace but scatter, which is part of the core.
_OTHER_TRACES = re.compile(rb"\.register\(\[(?:[\w$]+\(\),){30,}[\w$]+\(\)\]\)")
_FACTORY_START, _FACTORY_END = b"this, () => {", b"return Plotly;\n}));"


def own_asset(name: str) -> bytes:
    return (_STATIC / name).read_bytes()


def plotly_js() -> bytes:
    spec = find_spec("plotly")  # which does not import it
    assert spec is not None and spec.origin is not None
    return quick_to_start((Path(spec.origin).parent / "package_data/plotly.min.js").read_bytes())


def quick_to_start(bundle: bytes) -> bytes:
    """plotly.js for scatter traces alone, which starts ten times as fast. An unknown layout is kept."""
    bundle = _OTHER_TRACES.sub(b".register([])", bundle).rstrip()
    if _FACTORY_START in bundle[:1000] and bundle.endswith(_FACTORY_END):
        # A browser compiles a function in parentheses as it arrives, and parses any other a second time.
        return bundle.replace(_FACTORY_START, b"this, (function () {", 1).removesuffix(b";") + b");"
    return bundle
