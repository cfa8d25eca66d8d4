"""Names that `problem.py` holds."""

from epautotune.search.problem import Space, at_own_sms, build_space  # noqa: F401
