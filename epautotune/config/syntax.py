"""Names that `values.py` holds."""

from epautotune.config.values import MAX_JSON_BRACKETS, parse_json  # noqa: F401
