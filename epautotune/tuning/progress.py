"""Showing that tuning is under way: a bar on a terminal, and a plain line now and then elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from epautotune.log import logger
from epautotune.space.settings import Setting

_LINE_EVERY_S = 10


class Progress:
    def __init__(self, verbose: bool, draw: Callable[[str, int, int | None], None] | None) -> None:
        self._verbose, self._draw = verbose, draw
        self._text, self._total = "", 0
        self._seen: set[Setting] = set()
        self._last_line = time.monotonic()

    def phase(self, text: str, total: int = 0) -> None:
        """`total` is the number of candidates, where the phase goes through some."""
        self._text, self._total, self._seen = text, total, set()
        if self._draw:
            self._draw(text, 0, total or None)
        else:
            logger.info("%s", f"{text} among {total} candidates" if total else text)

    def timed(self, setting: Setting, samples_us: list[float]) -> None:
        self._seen.add(setting)
        if self._verbose:
            logger.info("%s: %s us", setting, ", ".join(f"{value:.0f}" for value in samples_us))
        if self._draw:
            self._draw(f"{self._text}: {setting}", len(self._seen), self._total)
        elif self._total and time.monotonic() - self._last_line > _LINE_EVERY_S:
            self._last_line = time.monotonic()
            logger.info("%s: %d of %d candidates timed", self._text, len(self._seen), self._total)


@contextlib.contextmanager
def open_progress(verbose: bool, bar: bool) -> Iterator[Progress]:
    if not (bar and sys.stderr.isatty()):
        yield Progress(verbose, None)
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(20), progress.TimeElapsedColumn(), progress.TextColumn("{task.description}")
    display = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False
    )
    with display:
        task = display.add_task("", total=None)
        yield Progress(
            verbose, lambda text, done, total: display.update(task, description=text, completed=done, total=total)
        )
