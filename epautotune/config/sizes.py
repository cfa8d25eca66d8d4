"""Names that `schema.py` holds."""

from epautotune.config.schema import assumed_tokens, how_to_state, remarks  # noqa: F401
