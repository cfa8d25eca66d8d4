"""The order of work on two streams: the compute stream, and DeepEP's own.

All work is done at once, on the host. What is simulated is what a GPU would guarantee: each launch on DeepEP's stream
has a position, and memory that it touches is off limits until the compute stream has waited for that position.
"""

import os
import time

from tests.cudasim.device.context import make_context

launched = 0
waited_for = 0
host_syncs = []
_spinning = False
_spun_s = 0


def enqueue(read_storages, written_storages):
    global launched
    launched += 1
    for storage in read_storages:
        storage.read_at = launched
    for storage in written_storages:
        storage.written_at = launched
    return launched


def wait_for(position):
    """The compute stream waits until DeepEP's has got to `position`."""
    global waited_for
    waited_for = max(waited_for, position)


def check_order(storage, writing, what):
    still_written = getattr(storage, "written_at", 0) > waited_for
    still_read = getattr(storage, "read_at", 0) > waited_for
    if still_written or (writing and still_read):
        raise RuntimeError(f"stream race: {what} uses a tensor before DeepEP's stream was waited for")


def host_sync(what):
    """Note that the host waited for the device."""
    global _spinning
    _spinning = False
    host_syncs.append(what)


def synchronize(device=None):
    make_context(device)
    wait_for(launched)
    host_sync("synchronize")


def sleep(cycles):
    """The GPU spins until the host next waits for it, which events see as a minute. For a slow host it never does."""
    global _spinning, _spun_s
    make_context()
    _spinning = not os.environ.get("CUDASIM_SLOW_HOST")
    _spun_s += 60 * _spinning


class Event:
    """torch.cuda.Event, on the host's clock."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._timing, self._time, self._syncs_needed = enable_timing, None, 0

    def record(self, stream=None):
        make_context()
        self._time = time.perf_counter() + _spun_s
        self._syncs_needed = len(host_syncs) + _spinning

    def query(self):
        return len(host_syncs) >= self._syncs_needed

    def synchronize(self):
        host_sync("Event.synchronize")

    def elapsed_time(self, end):
        if not all(event._timing and event._time is not None for event in (self, end)):
            raise ValueError("Both events must be recorded, and created with enable_timing=True")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._time - self._time) * 1e3
