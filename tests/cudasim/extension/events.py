"""How a call joins DeepEP's stream, and how its caller learns that it has finished."""

from tests.cudasim.device import launch, to_device, wait_for


class EventHandle:
    """A position on DeepEP's stream. One made from Python marks the compute stream, so waiting for it does nothing."""

    _position = None

    def current_stream_wait(self):
        if self._position is not None:
            wait_for(self._position)


def finish(reads, results, asynchronous):
    """Queues a call. Returns its results as device tensors, and an event unless the compute stream waits at once."""
    results = [None if result is None else to_device(result) for result in results]
    event = EventHandle()
    event._position = launch(reads, results)
    if asynchronous:
        return results, event
    event.current_stream_wait()
    return results, None
