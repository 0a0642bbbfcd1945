"""The manual's examples, so that tests can run them."""

import re
from pathlib import Path


def examples(page, language="python"):
    text = (Path(__file__).parent.parent / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
