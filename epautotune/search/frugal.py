"""Names that `strategies.py` holds."""

from epautotune.search.strategies import most_counts, most_trials  # noqa: F401
