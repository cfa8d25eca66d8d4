"""How ranks agree without a GPU and without a collective that could time out: JSON through the job's store.

A rank that raises tells the others, and one that dies is missed by its heartbeat, so nobody waits for ever.
"""

import contextlib
import copy
import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from epautotune.errors import EpautotuneError, InputError, RunError

ARRIVAL_S = 1800  # a rank may still be loading its model
SILENCE_S = 60
_BEAT_S = 2


class OutOfStep(RunError):
    """Raised in the middle of a turn, so the channel can only be left."""


class Relayed(EpautotuneError):
    """Another rank's error, raised here too."""


class _RelayedInput(Relayed, InputError):
    pass


class _RelayedRun(Relayed, RunError):
    pass


class Channel:
    """All members make the same calls in the same order. The first member is the lead."""

    def __init__(self, store: dist.Store, rank: int, members: Sequence[int]) -> None:
        self.store, self.rank, self.members = store, rank, list(members)
        self.silence_s: float = SILENCE_S
        self._name, self._turn = "all", 0
        self._written: list[str] = []
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    @property
    def leads(self) -> bool:
        return self.rank == self.members[0]

    def among(self, members: Sequence[int]) -> "Channel":
        """A channel for some of the ranks, which still hears of an error on any."""
        part = copy.copy(self)
        part.members, part._name, part._turn, part._written = list(members), f"{self._turn}.{members[0]}", 0, []
        return part

    def gather(self, value: Any) -> list[Any]:
        """Every member's value on the lead, and an empty list elsewhere."""
        base = self._next_key()
        if not self.leads:
            self._write(f"{base}/{self.rank}", value)
            return []
        return [value, *self._read({rank: f"{base}/{rank}" for rank in self.members[1:]})]

    def broadcast(self, value: Any = None) -> Any:
        key = self._next_key()
        if not self.leads:
            return self._read({self.members[0]: key})[0]
        self._write(key, value)
        return value

    def all_gather(self, value: Any) -> list[Any]:
        return list(self.broadcast(self.gather(value)))

    def alarm(self) -> int:
        """Tell the members, who may be in the middle of this turn, to cut it short. The first to do so gets 1."""
        with _contact():
            return self.store.add(f"{self._name}/{self._turn}/alarm", 1)

    def alarms(self) -> int:
        with _contact():
            self._relay_error()
            return self.store.add(f"{self._name}/{self._turn}/alarm", 0)

    def _next_key(self) -> str:
        # Started late, since importing a large library holds the GIL and would look like death.
        if self._heart.ident is None:
            self._heart.start()
        self._turn += 1
        return f"{self._name}/{self._turn}"

    def _write(self, key: str, value: Any) -> None:
        with _contact():
            self.store.set(key, zlib.compress(json.dumps(value).encode(), 1))  # type: ignore[arg-type]
        self._written.append(key)

    def _read(self, keys: dict[int, str]) -> list[Any]:
        if not keys:
            return []
        with _contact():
            self._wait(keys)
            values = [json.loads(zlib.decompress(value)) for value in self.store.multi_get(list(keys.values()))]
            # The other side has moved on, so it has read what this rank wrote before.
            while self._written:
                self.store.delete_key(self._written.pop())
        return values

    def _wait(self, keys: dict[int, str]) -> None:
        began = next_roll_call = time.monotonic()
        heard: dict[int, tuple[int, float]] = {}
        while not self.store.check(list(keys.values())):
            now = time.monotonic()
            if now - began > 0.05:
                self._relay_error()
            if now > next_roll_call + _BEAT_S:
                next_roll_call = now
                self._roll_call([rank for rank, key in keys.items() if not self.store.check([key])], heard, now)
            _pause(now - began)

    def _roll_call(self, ranks: list[int], heard: dict[int, tuple[int, float]], now: float) -> None:
        for rank in ranks:
            beats = self.store.add(f"beat/{rank}", 0)
            if rank not in heard or heard[rank][0] != beats:
                heard[rank] = beats, now
            if not beats and now - heard[rank][1] > ARRIVAL_S:
                raise OutOfStep(f"rank {rank} did not join within {ARRIVAL_S} s. Every rank must call setup().")
            if beats and now - heard[rank][1] > self.silence_s:
                raise OutOfStep(f"rank {rank} has been silent for {self.silence_s:g} s. Its log may say why it died.")

    def _relay_error(self) -> None:
        if self.store.check(["error"]):
            rank, bad_input, message = json.loads(self.store.get("error"))
            raise (_RelayedInput if bad_input else _RelayedRun)(f"on rank {rank}: {message}")

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError):  # the main thread reports a lost store
            while not self._stop.is_set():
                self.store.add(f"beat/{self.rank}", 1)
                self._stop.wait(_BEAT_S)

    def _leave(self, error: BaseException | None) -> None:
        self._stop.set()
        if self._heart.ident is not None:
            self._heart.join()
        with contextlib.suppress(RuntimeError):
            if error is not None and not isinstance(error, Relayed):
                message = str(error) if isinstance(error, EpautotuneError) else repr(error)
                self.store.compare_set("error", "", json.dumps([self.rank, isinstance(error, InputError), message]))
            self.store.add("left", 1)
            # Rank 0 may be serving the store, which must outlive the others' last read.
            if self.leads:
                _linger(lambda: self.store.add("left", 0) >= len(self.members))


def _pause(waited_s: float) -> None:
    """Polling, since a blocking read could not be interrupted. It adds about 5% to a wait."""
    time.sleep(min(max(waited_s / 20, 0.0003), 0.1))


def _linger(done: Callable[[], bool], limit_s: float = 10) -> None:
    began = time.monotonic()
    while not done() and (waited_s := time.monotonic() - began) < limit_s:
        _pause(waited_s)


@contextlib.contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise _RelayedRun(f"lost contact with the job's store ({cause}). Rank 0's log may say why.") from None


def job_store() -> dist.Store:
    """The store of the default process group, or a private one for a single process."""
    return dist.distributed_c10d._get_default_store() if dist.is_initialized() else dist.HashStore()


@contextlib.contextmanager
def open_channel(
    store: dist.Store | None = None, rank: int = 0, world_size: int = 1, members: Sequence[int] | None = None
) -> Iterator[Channel]:
    """Open a channel between `members`, or else all ranks. Without a store, on that of the default process group."""
    if store is None:
        store = job_store()
        if dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
    # torchrun's store outlives a restart of its workers.
    store = dist.PrefixStore(f"epautotune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if members is not None:
        store = dist.PrefixStore(f"{members[0]}-{zlib.crc32(repr(members).encode())}", store)
    with _contact():
        use = store.add(f"uses/{rank}", 1)
    channel = Channel(dist.PrefixStore(str(use), store), rank, members or range(world_size))
    try:
        yield channel
    except BaseException as error:
        channel._leave(error)
        raise
    channel._leave(None)
