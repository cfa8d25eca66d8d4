"""A report as one HTML page that loads nothing and runs nothing."""

import functools
from typing import Any

from epautotune import __version__
from epautotune.reports.charts import Figure
from epautotune.reports.report import Report, duration, printable


def render_page(report: Report, figures: dict[str, list[Figure | None]]) -> str:
    """Fill `page.html`. `figures` are listed by section."""
    return _template().render(report=report, figures=figures)


@functools.cache
def _template() -> Any:
    import jinja2  # which a report in the terminal need not wait for

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("epautotune.reports", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # a macro's markup is a subclass
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(version=__version__, duration=duration)
    return templates.get_template("page.html")
