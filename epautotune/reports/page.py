"""A report as one HTML page that loads nothing and runs nothing."""

from epautotune.reports.charts import Sections
from epautotune.reports.report import Report, duration, printable


def render_page(report: Report, figures: Sections) -> str:
    import jinja2  # which a report in the terminal need not wait for

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("epautotune.reports", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # a macro's markup is a subclass
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["duration"] = duration
    return templates.get_template("page.html").render(report=report, figures=figures)
