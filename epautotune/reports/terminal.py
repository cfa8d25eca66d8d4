"""Reports in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from epautotune.reports.report import Report, Table, printable


def literal(text: str, console: Console, style: str = "") -> Text:
    """Return `text` with no markup or escapes, in characters that the console can write."""
    return Text(printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding), style)


def print_report(report: Report, console: Console) -> None:
    def line(text: str = "", style: str = "") -> None:
        # The terminal wraps it, so that a sentence stays one line for grep and for pasting.
        console.print(literal(text, console, style), soft_wrap=True)

    line(report.title, "dim")
    line(report.verdict, "bold")
    for text in filter(None, (report.breakdown, report.cost, *report.caveats)):
        line(text)
    for warning in report.warnings:
        line(f"Note: {warning}", "yellow")
    for table in report.tables:
        line()
        line(table.title, "bold")
        console.print(_lay_out(table, console))
        if table.caption:
            line(table.caption, "dim")
    if report.facts:
        line()
    for name, text in report.facts.items():
        line(f"{name + ':':<{max(map(len, report.facts)) + 2}}{text}")
    for place, code in report.paste.items():
        line()
        line(f"{place}:", "bold")
        for row in code.split("\n"):
            line(f"  {row}", "cyan")


def _lay_out(table: Table, console: Console) -> RichTable:
    laid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, name in enumerate(table.header):
        laid.add_column(
            literal(name, console), justify="left" if column < table.text_columns else "right", overflow="fold"
        )
    for row in table.rows:
        laid.add_row(*(literal(cell, console) for cell in row))
    return laid
