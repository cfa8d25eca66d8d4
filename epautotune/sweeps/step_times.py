"""Names that `sweep.py` holds."""

from epautotune.sweeps.sweep import read_curve, read_trace  # noqa: F401
