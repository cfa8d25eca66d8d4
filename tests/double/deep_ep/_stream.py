"""Events, and a communication stream whose asynchronous outputs are garbage until they are waited on."""

import collections

from ._machine import without

_IN_FLIGHT = 8  # older calls count as finished, which bounds the memory held for calls that nobody waits on


class EventHandle:
    _finish = None

    def current_stream_wait(self):
        if self._finish:
            self._finish()


class EventOverlap:
    def __init__(self, event=None, extra_tensors=None):
        self.event, self.extra_tensors = event, extra_tensors

    @without(dict.fromkeys(["1.2.1", "1", "hybrid"], ("release_handle",)))
    def current_stream_wait(self, release_handle=False):
        assert self.event is not None, "a synchronous call has no event"
        self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.event is not None:
            self.current_stream_wait()


class Stream:
    """Writes to storages, which autograd's version counters do not see. All bits set is NaN, or -1 as an id."""

    def __init__(self):
        self._calls = 0
        self._unfinished = collections.deque()  # (call number, storage, its real content), oldest first

    def uncover(self):
        """A stream runs in order, so the next call may read what earlier ones wrote."""
        for _, storage, content in self._unfinished:
            storage.copy_(content)

    def _finish(self, number):
        while self._unfinished and self._unfinished[0][0] <= number:
            _, storage, content = self._unfinished.popleft()
            storage.copy_(content)

    def record(self, asynchronous, *outputs):
        number = self._calls = self._calls + 1
        self._finish(number - _IN_FLIGHT if asynchronous else number)
        if not asynchronous:
            return EventOverlap()
        storages = [output.untyped_storage() for output in outputs if output is not None]
        self._unfinished += [(number, storage, storage.clone()) for storage in storages]
        for _, storage, _ in self._unfinished:
            storage.fill_(255)
        event = EventHandle()
        event._finish = lambda: self._finish(number)
        return EventOverlap(event)
