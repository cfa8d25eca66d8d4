"""The order of work on two streams: the compute stream, and DeepEP's own. Any `torch.cuda.Stream()` is the latter.

All work is done at once, on the host. What is simulated is what a GPU would guarantee: each launch on DeepEP's stream
has a position, and memory that it touches is off limits until the compute stream has waited for that position.
"""

import contextlib
import os
import time

from tests.cudasim.device.context import make_context

launched = 0
waited_for = 0
computed = 0  # the same two counts, for writes on the compute stream
seen_computed = 0
aside = False  # whether DeepEP's stream is the current one
host_syncs = []
capture = None  # the CUDA graph that is being captured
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


def touch(storage, writing, what):
    """Note that work on the current stream uses `storage`, and fail if the other stream may not be done with it."""
    global computed
    if aside:
        if getattr(storage, "computed_at", 0) > seen_computed:
            raise RuntimeError(f"stream race: {what} uses a tensor before the compute stream was waited for")
        enqueue([storage], [storage] * writing)
        return
    still_written = getattr(storage, "written_at", 0) > waited_for
    still_read = getattr(storage, "read_at", 0) > waited_for
    if still_written or (writing and still_read):
        raise RuntimeError(f"stream race: {what} uses a tensor before DeepEP's stream was waited for")
    if writing:
        storage.computed_at = computed = computed + 1


def host_sync(what):
    """Note that the host waited for the device."""
    global _spinning
    if capture:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
    _spinning = False
    host_syncs.append(what)


def synchronize(device=None):
    global seen_computed
    make_context(device)
    wait_for(launched)
    seen_computed = computed
    host_sync("synchronize")


def sleep(cycles):
    """The GPU spins until the host next waits for it, which events see as a minute. For a slow host it never does."""
    global _spinning, _spun_s
    make_context()
    _spinning = not os.environ.get("CUDASIM_SLOW_HOST")
    _spun_s += 60 * _spinning


class Stream:
    def __init__(self, device=None, priority=0):
        make_context(device)
        self.aside = True

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.aside != self.aside:
            event.complete()

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()


def current_stream(device=None):
    stream = Stream(device)
    stream.aside = aside
    return stream


@contextlib.contextmanager
def on_stream(stream):
    global aside
    before, aside = aside, stream.aside
    try:
        yield
    finally:
        aside = before


class Event:
    """torch.cuda.Event, on the host's clock."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._timing, self._time, self._syncs_needed = enable_timing, None, 0
        self.aside, self._position = False, 0

    def record(self, stream=None):
        make_context()
        self.aside = stream.aside if stream else aside
        self._position = launched if self.aside else computed
        self._time = None if capture else time.perf_counter() + _spun_s  # a captured event has no time
        self._syncs_needed = len(host_syncs) + _spinning

    def complete(self):
        """The other stream may now rely on the work before this event."""
        global seen_computed
        if self.aside:
            wait_for(self._position)
        else:
            seen_computed = max(seen_computed, self._position)

    def query(self):
        return len(host_syncs) >= self._syncs_needed

    def synchronize(self):
        self.complete()
        host_sync("Event.synchronize")

    def elapsed_time(self, end):
        if not all(event._timing and event._time is not None for event in (self, end)):
            raise ValueError("Both events must be recorded, and created with enable_timing=True")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._time - self._time) * 1e3
