"""A report as one HTML page that loads nothing and runs nothing."""

from collections.abc import Mapping, Sequence
from importlib import resources

from epautotune import __version__
from epautotune.reports.charts import escaped, figure
from epautotune.reports.report import Report, Table


def _table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        kinds = (' class="figure"' * (column >= table.text_columns) for column in range(len(cells)))
        joined = "".join(f"<{tag}{kind}>{escaped(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{joined}</tr>"

    rows = "".join([row(table.header, "th"), *(row(cells, "td") for cells in table.rows)])
    return figure(table.title, f'<div class="scroll"><table class="plain">{rows}</table></div>', table.caption)


def _section(title: str, figures: Sequence[str]) -> str:
    return f'<h2>{escaped(title)}</h2><div class="figures">{"".join(figures)}</div>\n' if any(figures) else ""


def _code(place: str, code: str) -> str:
    return figure(place, "<pre>" + "\n".join(map(escaped, code.split("\n"))) + "</pre>")


def render_page(report: Report, figures: Mapping[str, Sequence[str]]) -> str:
    """`figures` holds markup from `charts`, by section."""
    style = resources.files("epautotune.reports").joinpath("page.css").read_text(encoding="utf-8")
    remarks = [("caveat", text) for text in report.caveats] + [("warning", text) for text in report.warnings]
    facts = "".join(f"<dt>{escaped(name)}</dt><dd>{escaped(text)}</dd>" for name, text in report.facts.items())
    return "".join(
        [
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n""",
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n',
            f"<title>{escaped(report.title)}</title>\n<style>\n{style}</style></head>\n<body>\n",
            f'<p class="kind">{escaped(report.title)}</p>\n<h1>{escaped(report.verdict)}</h1>\n',
            *(f'<p class="{kind}">{escaped(text)}</p>\n' for kind, text in remarks),
            f'<div class="tables">{"".join(map(_table, report.tables))}</div>\n',
            *(_section(title, drawn) for title, drawn in figures.items()),
            _section("Lines to paste", [_code(place, code) for place, code in report.paste.items()]),
            f"<h2>The run</h2><dl>{facts}</dl>\n" if facts else "",
            f"<footer>epautotune {__version__}</footer>\n</body></html>\n",
        ]
    )
