"""The demo's made-up GPU: the SMs that speed up DeepEP's calls are missing from the compute beside them."""

import time
from typing import Any

SMS = 132
_COMPUTE_S = 0.2  # on all of them
_CROWDING = 3  # far more than on a real GPU, so that the answer stands out from a busy machine's noise

# For the test double: a call takes less time with more SMs, and more with chunks that are too small or too large.
SCENARIO = {
    "delays": [
        *({"when": {"num_sms": count}, "ms": 128 / count} for count in range(2, SMS + 1, 2)),
        {"when": {"nvl_chunk": {"max": 3}}, "ms": 3},
        {"when": {"nvl_chunk": {"min": 25}}, "ms": 3},
    ]
}


def compute_beside(handle: Any) -> None:
    """Take as long as a step's compute would on the SMs that the dispatch of `handle` leaves free."""
    taken = 2 * handle[1].size(1)  # V1's handle has a column for each channel, and a channel has two SMs
    time.sleep(_COMPUTE_S * (SMS / max(SMS - taken, SMS / 2)) ** _CROWDING)
