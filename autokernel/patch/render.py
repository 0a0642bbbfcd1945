"""The templates of what a patch adds."""

import jinja2

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("autokernel.patch"),
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
)
_templates.filters["pyrepr"] = repr


def render(name: str, **values: object) -> str:
    return _templates.get_template(f"{name}.j2").render(values)
