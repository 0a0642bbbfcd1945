"""The templates of the files that capture writes. Imports no torch."""

import jinja2

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autokernel.capture", ""),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
