"""A document as HTML with no script, which loads nothing. All of its text is escaped."""

import functools

import jinja2

from torusplan.reports.blocks import Document, printable


def as_html(document: Document, whole_page: bool) -> str:
    """A file of its own, or a fragment for a notebook, which takes the notebook's colours."""
    return _template().render(document=document, whole_page=whole_page)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torusplan.reports", "."),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html")
