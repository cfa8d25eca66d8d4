"""The package's logger."""

import logging
import sys

logger = logging.getLogger("epautotune")


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` for each line, so that a progress bar can redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        sys.stderr.write(f"epautotune: {level}{self.format(record)}\n")
        sys.stderr.flush()


def ensure_visible() -> None:
    """Show our lines at INFO, through the application's handlers if it has any and on stderr otherwise."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_Stderr())
        logger.propagate = False
