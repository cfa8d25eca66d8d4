"""This process's place in its job: whether it speaks for it, only launches it, or must leave the framework alone."""

import os
import sys

from epautotune.cluster.processes import SWITCH_VARIABLE
from epautotune.log import ensure_visible, logger

IN_USE: set[str] = set()  # the transports that were seen or named, which leaves nothing to explain
CALLS = "calls"  # in the job's store: claimed by the first rank to call a transport that is tuned
_WORKER_S = 0.5  # of CPU time: less than importing torch takes, and more than a library's look at the machine


def warn(text: str) -> None:
    """Warn once in a job, unless epautotune is switched off."""
    from epautotune.config.schema import is_disabled

    if is_first_rank() and not is_disabled():
        ensure_visible()
        logger.warning("%s", text)


def name_untuned(title: str) -> None:
    """Say, once in a job, that the framework is building a transport that is not tuned."""
    if title not in IN_USE:
        warn(f"the framework uses {title}, which epautotune does not tune. It keeps its own settings there")
    IN_USE.add(title)


def say_if_never_called() -> None:
    """After a job's first steps, say so if none of its ranks has called a transport that is tuned."""
    state = sys.modules.get("epautotune.state")
    if IN_USE or not is_first_rank() or (state and state.STATE.result):  # `setup` says what it uses
        return
    from epautotune.cluster.channel import Notices

    if Notices(CALLS).is_first(CALLS):
        IN_USE.add("another")
        warn(
            "the job has trained for some steps with no call of DeepEP, so nothing is tuned. Its tokens may go by "
            "all-to-all or another transport. Choose DeepEP or Hybrid-EP in the framework's options"
        )


def is_launcher() -> bool:
    """Tell, as it ends, whether this process is no rank and has left the work to others that got the switch."""
    started_workers = "ray" in sys.modules or os.times().children_user > _WORKER_S
    return started_workers and "RANK" not in os.environ and bool(os.environ.get(SWITCH_VARIABLE))


def is_first_rank() -> bool:
    """Tell whether this process speaks for the job, also before torch.distributed is up."""
    dist = sys.modules.get("torch.distributed")
    return bool(dist.get_rank() == 0 if dist and dist.is_initialized() else os.environ.get("RANK", "0") == "0")


def switched_off() -> bool:
    """Tell whether the framework must be left alone, and say so if it must."""
    from epautotune.config.schema import is_disabled

    if is_disabled() and is_first_rank():
        ensure_visible()
        logger.info("EPAUTOTUNE_DISABLE is set, so nothing is tuned or patched: the framework keeps its own settings")
    return is_disabled()
