"""EPAUTOTUNE_DISABLE, as every way into a framework honours it."""

import os
import sys

from epautotune.config.deepep import is_disabled
from epautotune.log import ensure_visible, logger


def is_first_rank() -> bool:
    """Tell whether this process speaks for the job, also before torch.distributed is up."""
    dist = sys.modules.get("torch.distributed")
    return bool(dist.get_rank() == 0 if dist and dist.is_initialized() else os.environ.get("RANK", "0") == "0")


def switched_off() -> bool:
    """Tell whether the framework must be left alone, and say so if it must."""
    if is_disabled() and is_first_rank():
        ensure_visible()
        logger.info("EPAUTOTUNE_DISABLE is set, so nothing is tuned or patched: the framework keeps its own settings")
    return is_disabled()
