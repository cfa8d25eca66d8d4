"""Names that `problem.py` holds."""

from epautotune.search.problem import FEWER, choose_finalists, conclude, curve_of, edges, pick_of  # noqa: F401
