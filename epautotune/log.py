"""The package's logger."""

import logging
import sys

logger = logging.getLogger("epautotune")


class _Stderr(logging.Handler):
    """Writes the lines that no handler of the application gets, whenever it adds one.

    Looks up `sys.stderr` for each line, so that a progress bar can redirect it.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers != [self] or (logger.propagate and logging.root.handlers):
            return
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        sys.stderr.write(f"epautotune: {level}{self.format(record)}\n")
        sys.stderr.flush()


def ensure_visible() -> None:
    """Show our lines at INFO, through the application's handlers if it has any and on stderr otherwise."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(_Stderr())
