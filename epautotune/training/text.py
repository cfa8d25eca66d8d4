"""Names that `inputs.py` holds."""

from epautotune.training.inputs import Text  # noqa: F401
