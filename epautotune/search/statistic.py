"""Names that `problem.py` holds."""

from epautotune.search.problem import estimate  # noqa: F401
