"""How ranks agree without a GPU and without a collective that could time out: JSON through the job's store.

A rank that raises tells the others, and one that dies is missed by its heartbeat, so nobody waits for ever.
"""

import contextlib
import copy
import json
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from epautotune.cluster.guest import own_imports, passing_signals
from epautotune.cluster.processes import STARTED, Stopwatch
from epautotune.errors import EpautotuneError, InputError, RunError

ARRIVAL_S = 1800  # a rank may still be loading its model
SILENCE_S = 60
ORDER_S = 10  # for the ranks of a group to reach one dispatch. Hybrid-EP's all-gather gives up after about 20 s
_BEATS = 6  # in that time
_IDLE_POLL_S = 3  # two operations each, which with the heartbeats makes under one a second
_LINGER_S = 10
_CROWD = 128  # more ranks than this must not all poll quickly
_BATCH = 512  # keys in one request


class OutOfStep(RunError):
    """Raised in the middle of a turn, so the channel can only be left."""


class Relayed(EpautotuneError):
    """Another rank's error, raised here too."""


class _RelayedInput(Relayed, InputError):
    pass


class _RelayedRun(Relayed, RunError):
    pass


class Channel:
    """Passes values between ranks. All members make the same calls in the same order, and the first is the lead.

    Only the lead needs the whole list of `members`. Elsewhere its first entry is enough.
    """

    def __init__(self, store: dist.Store, rank: int, members: Sequence[int]) -> None:
        self.store, self.rank, self.members = store, rank, members
        self.silence_s: float = SILENCE_S
        self.arrival_s: float = ARRIVAL_S
        self.crowded = len(members) > _CROWD
        self.idle = self.crowded  # spares the store, at the price of waking up to 3 s late
        self._name, self._turn, self._parts = "all", 0, 0
        self._written: list[str] = []
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    @property
    def leads(self) -> bool:
        return self.rank == self.members[0]

    def among(self, members: Sequence[int], idle: bool = False) -> "Channel":
        """A channel for some of the ranks, which still hears of an error on any."""
        self._parts += 1
        part = copy.copy(self)
        part.members, part.idle, part._name = members, idle, f"{self._name}/{self._turn}.{self._parts}.{members[0]}"
        part._turn, part._parts, part._written = 0, 0, []
        return part

    def gather(self, value: Any) -> list[Any]:
        """Every member's value on the lead, and an empty list elsewhere."""
        base = self._next_key()
        with _contact():
            if not self.leads:
                self.store.set(f"{base}/{self.rank}", _pack(value))
                self.store.add(base, 1)
                self._written.append(f"{base}/{self.rank}")
                return []
            keys = {rank: f"{base}/{rank}" for rank in self.members[1:]}
            if not keys:
                return [value]
            for _ in self._waiting_for(keys):
                if self.store.add(base, 0) == len(keys):
                    break
            self._written.append(base)
            return [value, *self._take(list(keys.values()))]

    def broadcast(self, value: Any = None) -> Any:
        key = self._next_key()
        with _contact():
            if not self.leads:
                return self._receive(key)
            self.store.set(key, _pack(value))
        self._written.append(key)
        return value

    def scatter(self, values: Mapping[int, Any]) -> Any:
        """Give each member its own of the lead's values, which are by rank, or None."""
        base = self._next_key()
        with _contact():
            if not self.leads:
                value = self._receive(f"{base}/{self.rank}")
                self._written.append(f"{base}/{self.rank}")
                return value
            for ranks in _batches(self.members[1:]):
                keys, packed = [f"{base}/{rank}" for rank in ranks], [_pack(values.get(rank)) for rank in ranks]
                self.store.multi_set(keys, packed)  # type: ignore[attr-defined]
        return values.get(self.rank)

    def all_gather(self, value: Any) -> list[Any]:
        """Every member's value on every member, which is quadratic in bytes."""
        return list(self.broadcast(self.gather(value)))

    def barrier(self) -> None:
        self.gather(None)
        self.broadcast()

    def orders(self, ranks: Sequence[int]) -> "Orders":
        """Open a line among some of the members, which outlasts the channel. The lead gives its orders if it is one."""
        first = self.members[0] if self.members[0] in ranks else min(ranks)
        self._parts += 1
        store = dist.PrefixStore(f"{self._name}/{self._turn}.{self._parts}/orders/{first}", self.store)
        return Orders(store, self.rank == first, len(ranks))

    def alarm(self, scope: str = "") -> int:
        """Tell the members that listen to `scope` to cut this turn short. The first to do so gets 1."""
        with _contact():
            return self.store.add(f"{self._name}/{self._turn}/alarm/{scope}", 1)

    def alarms(self, scope: str = "") -> int:
        with _contact():
            self._relay_error()
            return self.store.add(f"{self._name}/{self._turn}/alarm/{scope}", 0)

    def _next_key(self) -> str:
        # Started late, since importing a large library holds the GIL and would look like death.
        if self._heart.ident is None:
            self._heart.start()
        self._turn, self._parts = self._turn + 1, 0
        return f"{self._name}/{self._turn}"

    def _receive(self, key: str) -> Any:
        for _ in self._waiting_for({self.members[0]: key}):
            if self.store.check([key]):
                break
        return self._take([key])[0]

    def _take(self, keys: list[str]) -> list[Any]:
        values = [json.loads(zlib.decompress(value)) for value in self._get(keys)]
        # The other side has moved on, so it has read what this rank wrote before.
        while self._written:
            self.store.delete_key(self._written.pop())
        return values

    def _get(self, keys: list[str]) -> list[bytes]:
        return [value for batch in _batches(keys) for value in self.store.multi_get(list(batch))]

    def _waiting_for(self, keys: dict[int, str]) -> Iterator[None]:
        """Yield whenever it is time to look for the ranks' keys, and raise once there is no point in it."""
        heard: dict[int, tuple[int, float]] = {}
        called_s, idle = 0.0, self.idle and not self.leads
        for waited_s in _polls(idle):
            yield
            if waited_s > (1 if idle else 0.05):
                self._relay_error()
            if waited_s > called_s + SILENCE_S / _BEATS:
                called_s = waited_s
                self._roll_call(keys, heard, waited_s)

    def _roll_call(self, keys: dict[int, str], heard: dict[int, tuple[int, float]], now_s: float) -> None:
        for rank, beats in zip(keys, map(int, self._get([f"beat/{rank}" for rank in keys])), strict=True):
            if rank not in heard or heard[rank][0] != beats:
                heard[rank] = beats, now_s
            limit_s = self.arrival_s if beats == 1 else self.silence_s  # the first is from joining, with no heart yet
            if now_s - heard[rank][1] > limit_s and not self.store.check([keys[rank]]):
                raise OutOfStep(f"rank {rank} has been silent for {limit_s:g} s. Its log may say why it died.")

    def _relay_error(self) -> None:
        if self.store.check(["error"]):
            rank, bad_input, message = json.loads(self.store.get("error"))
            raise (_RelayedInput if bad_input else _RelayedRun)(f"on rank {rank}: {message}")

    def _beat(self) -> int:
        return self.store.add(f"beat/{self.rank}", 1)

    def _keep_beating(self) -> None:
        with contextlib.suppress(RuntimeError):  # the main thread reports a lost store
            while not self._stop.is_set():
                self._beat()
                self._stop.wait(SILENCE_S / _BEATS)

    def _admit(self, door: dist.Store, session: int) -> None:
        """On the lead: announce the session, with the last ticket that it has seen, until every member is in."""
        self._beat()
        announced = 0
        for waited_s in _polls(idle=False):
            if self.store.add("joined", 0) == len(self.members) - 1:
                return
            if (ticket := door.add("tickets", 0)) != announced:
                door.set("session", f"{session} {(announced := ticket)}")
            if waited_s > self.arrival_s:
                for rank in self.members:
                    if not self.store.check([f"beat/{rank}"]):
                        raise _absent(rank, self.arrival_s)

    def _enter(self, door: dist.Store, ticket: int) -> None:
        """Join the session of a lead that has seen this rank's ticket, and so cannot be one from before a restart."""
        for waited_s in _polls(self.idle):
            session, seen = map(int, door.compare_set("session", "", "0 0").split())  # a read that cannot block
            if seen >= ticket:
                self.store = dist.PrefixStore(str(session), door)
                if self._beat() == 1:  # or else this rank has been through it, and the lead still admits others
                    self.store.add("joined", 1)
                    return
            if waited_s > self.arrival_s:
                raise _absent(self.members[0], self.arrival_s)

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
            for waited_s in _polls(idle=False) if self.leads else ():
                if waited_s > _LINGER_S or self.store.add("left", 0) >= len(self.members):
                    break


class Orders:
    """A line from a group's first rank to the group, on which all take an order or none does.

    If a rank is late or has lost the store, all get None. The one gap, which no protocol closes, is a rank that
    loses the store between saying that it is here and reading the order.
    """

    def __init__(self, store: dist.Store, leads: bool, size: int) -> None:
        self._store, self.leads, self._size, self._turn = store, leads, size, 0
        self._unread: list[int] = []  # turns whose keys a rank may still need

    @passing_signals()
    def agree(self, order: Any) -> Any:
        """Return the lead's order, or None. All ranks call this at the same point of their work."""
        if self._size == 1:
            return order
        self._turn += 1
        store, key, text = self._store, str(self._turn), "null"
        try:
            if not self.leads and store.add(f"{key}/here", 1) == self._size - 1:
                store.set(f"{key}/all", "")
            with contextlib.suppress(TimeoutError):
                _wait(store, f"{key}/all" if self.leads else key)
                text = json.dumps(order) if self.leads else text
            agreed = json.loads(store.compare_set(key, "", text))  # the first word stands
        except RuntimeError:
            return None
        if self.leads:
            self._tidy(all_here=agreed is not None)
        return agreed

    def _tidy(self, all_here: bool) -> None:
        with contextlib.suppress(RuntimeError):
            while all_here and self._unread:
                turn = self._unread.pop()
                for suffix in ("", "/here", "/all"):
                    self._store.delete_key(f"{turn}{suffix}")
        self._unread.append(self._turn)


def _wait(store: dist.Store, key: str) -> None:
    try:
        store.wait([key], timedelta(seconds=ORDER_S))
    except dist.DistNetworkError:
        raise
    except RuntimeError as error:  # each kind of store has its own way of timing out
        raise TimeoutError from error


class Notices:
    """Values that ranks leave for each other in the job's store. No call waits for another rank."""

    def __init__(self, name: str, store: dist.Store | None = None, written: list[Any] | None = None) -> None:
        self._store = dist.PrefixStore(name, store or dist.PrefixStore("epautotune", job_store()))
        self._written = [] if written is None else written

    def under(self, name: str) -> "Notices":
        return Notices(name, self._store, self._written)

    def _text(self, key: str) -> str:
        return self._store.compare_set(key, "", "").decode()  # a read that cannot block

    def read(self, key: str) -> Any:
        return json.loads(self._text(key) or "null")

    def post(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))
        self._note(key)

    def append(self, key: str, entry: Any) -> None:
        self._store.append(key, json.dumps(entry) + "\n")  # type: ignore[attr-defined]
        self._note(key)

    def entries(self, key: str) -> list[Any]:
        return [json.loads(line) for line in self._text(key).splitlines()]

    def swap(self, key: str, seen: Any, value: Any) -> bool:
        """Post a value if the key still holds what was `seen` there, and tell whether it did."""
        text = json.dumps(value)
        if swapped := self._store.compare_set(key, "" if seen is None else json.dumps(seen), text).decode() == text:
            self._note(key)
        return swapped

    def claim(self, key: str) -> tuple[str, bool]:
        """Take a role unless another rank has it. Return a name for the holder's term, and whether that is new."""
        mine = [dist.get_rank() if dist.is_initialized() else 0, time.time()]
        # What is older than this process was left by an attempt that torchrun has restarted.
        while (seen := self.read(key)) is None or seen[1] < STARTED:
            if self.swap(key, seen, mine):
                return str(mine), True
        return str(seen), False

    def is_first(self, what: str) -> bool:
        """Tell whether no other rank has done this, so that a job of many says a thing once."""
        with contextlib.suppress(RuntimeError):
            return self.claim(f"first/{zlib.crc32(what.encode())}")[1]
        return True

    def _note(self, key: str) -> None:
        if (self._store, key) not in self._written:
            self._written.append((self._store, key))

    def withdraw(self) -> None:
        """Take back what this rank has left, so that a later start in the same job begins afresh."""
        with contextlib.suppress(RuntimeError):  # the rank that served the store may have left
            while self._written:
                store, key = self._written.pop()
                store.delete_key(key)


def _absent(rank: int, arrival_s: float) -> OutOfStep:
    return OutOfStep(
        f"rank {rank} did not join within {arrival_s:g} s. Every rank must call setup(), or have the switch on."
    )


def _pack(value: Any) -> Any:
    return zlib.compress(json.dumps(value).encode(), 1)


def _batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[first : first + _BATCH] for first in range(0, len(items), _BATCH))


def _polls(idle: bool) -> Iterator[float]:
    """Yield the seconds waited, at growing intervals, since a blocking read could not be interrupted.

    That adds about 5% to a wait. An idle rank's may double.
    """
    watch, waited_s = Stopwatch(), 0.0
    while True:
        yield waited_s
        pause_s = min(max(waited_s, 0.005) if idle else max(waited_s / 20, 0.0003), _IDLE_POLL_S)
        time.sleep(pause_s)
        waited_s = watch.read(pause_s)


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
    store: dist.Store | None = None,
    rank: int = 0,
    world_size: int = 1,
    members: Sequence[int] | None = None,
    arrival_s: float | None = None,
) -> Iterator[Channel]:
    """Open a channel between `members`, or else all ranks. Without a store, on that of the default process group."""
    if store is None:
        store = job_store()
        if dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
    door = dist.PrefixStore("epautotune", store)
    if members is not None:
        door = dist.PrefixStore(f"{members[0]}-{zlib.crc32(repr(members).encode())}", door)
    # torchrun's store can outlive a restart, and its agents count restarts differently. So the keys of each use lie
    # under the number of the lead's ticket, which no earlier use can have had.
    with _contact():
        ticket = door.add("tickets", 1)
    channel = Channel(dist.PrefixStore(str(ticket), door), rank, members or range(world_size))
    channel.arrival_s = arrival_s or channel.arrival_s
    try:
        with passing_signals(), own_imports():
            with _contact():
                (channel._admit if channel.leads else channel._enter)(door, ticket)
            yield channel
    except BaseException as error:
        channel._leave(error)
        raise
    channel._leave(None)
