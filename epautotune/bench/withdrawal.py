"""Taking winners out of the cache once a command has proved them wrong or slower."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from epautotune.cluster.channel import Channel, open_channel
from epautotune.config.schema import Config
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.results.cache import BAN_DAYS, calls_key, withdraw
from epautotune.results.format import Result, Trial
from epautotune.space.settings import Pair, Setting
from epautotune.state import STATE
from epautotune.tuning.group import TuningGroup, join_group
from epautotune.tuning.session import Session
from epautotune.workers.worker import failure_of

_POLL_S = 0.1
_LEAD_S = 120  # DeepEP holds the GIL while it waits for a peer, and gives up after 100 s
_BLAMELESS = "-"


def withdraw_winners(
    group: TuningGroup, config: Config, result: Result, reason: str, wrong: Sequence[Setting] = ()
) -> None:
    """On the lead, withdraw this job's entry if it holds the result's winners, and ban the `wrong` settings."""
    if not group.channel.leads or result.source == "default":
        return
    try:
        cache = Session(group, config.with_deepep(autotune=True, result=None)).cache
    except InputError:  # its routing cannot be read, so no start with this config gets to an entry
        return
    assert cache is not None
    withdraw(config.deepep, result.model_copy(update={"key": cache.key}), reason)
    if result.key and calls_key(result.key) == calls_key(cache.key):  # another search for the same calls
        withdraw(config.deepep, result, reason)
    for setting in wrong if config.deepep.cache and not config.deepep.share_gpu else ():
        cache.ban(setting, Trial.of(setting, group.target.transport, status="wrong", cause=reason))
        logger.warning("%s is banned for %d days: it was wrong again, while the baseline was right", setting, BAN_DAYS)


class Guard:
    """Withdraws the winners that this process runs. A rank that fails waits for that, as its exit ends the job."""

    def __init__(self, channel: Channel, group: TuningGroup, config: Config, result: Result) -> None:
        self.channel, self._group, self._config, self._result = channel, group, config, result
        self._stop = threading.Event()

    def withdraw(self, reason: str, wrong: Sequence[Setting] = ()) -> None:
        """Withdraw the entry and ban the `wrong` settings. Collective."""
        withdraw_winners(self._group, self._config, self._result, reason, wrong)
        self.channel.barrier()

    def repeated(self, counts: Mapping[Setting, int], pair: Pair | None = None) -> list[Setting]:
        """Return the first winner, or half of `pair`, that was wrong twice in every expert-parallel group.

        Collective. `counts` are this rank's wrong rounds. A wrong dispatch can spoil the combine that follows it.
        """
        pair, size = pair or self._result.pair, self._group.target.workload.num_ranks
        by_rank = self.channel.all_gather([counts.get(setting, 0) for setting in pair])
        groups = [by_rank[first : first + size] for first in range(0, len(by_rank), size)]
        twice = [all(any(theirs[index] > 1 for theirs in group) for group in groups) for index in range(len(pair))]
        return [pair[twice.index(True)]] if any(twice) else []

    @contextlib.contextmanager
    def calling(self, winners: bool) -> Iterator[None]:
        """Tell the lead of an error in the block. Only the job's first counts, as it makes other ranks fail too."""
        try:
            yield
        except (RuntimeError, MemoryError, AssertionError) as error:
            failure, store = failure_of(error), self.channel.store
            reason = f"their calls failed on rank {self.channel.rank} ({failure.cause})"
            with contextlib.suppress(RuntimeError):  # the store may have gone with the lead
                store.compare_set("guard/failed", "", reason if winners and failure.kind != "oom" else _BLAMELESS)
                deadline = time.monotonic() + _LEAD_S
                while not store.check(["guard/done"]) and time.monotonic() < deadline:
                    time.sleep(_POLL_S)
            raise

    def _watch(self) -> None:
        """Wait for a failure on a thread, since the lead's own may be in a call that the failed rank never joins."""
        store = self.channel.store
        with contextlib.suppress(RuntimeError):
            while not store.check(["guard/failed"]):
                if self._stop.wait(_POLL_S):
                    return
            if (reason := store.get("guard/failed").decode()) != _BLAMELESS:
                withdraw_winners(self._group, self._config, self._result, reason)
            store.set("guard/done", "")


@contextlib.contextmanager
def open_guard(config: Config) -> Iterator[Guard]:
    """Guard the winners after `hook.start`. Collective over all ranks."""
    backend, _ = STATE.active()
    assert STATE.result is not None
    with open_channel() as channel:
        group = join_group(channel, config, backend.group, backend.device)
        assert group is not None
        guard = Guard(channel, group, config, STATE.result)
        watcher = threading.Thread(target=guard._watch, daemon=True)
        if channel.leads:
            watcher.start()
        try:
            yield guard
        finally:
            guard._stop.set()
            if channel.leads:
                watcher.join()
