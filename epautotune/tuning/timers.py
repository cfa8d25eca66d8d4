"""The live timings behind the search's `Timer`."""

from collections import Counter
from collections.abc import Callable

from epautotune.space.settings import Setting
from epautotune.tuning.supervisor import Supervisor

Watcher = Callable[[Setting, list[float]], None]


class Replaying:
    """Serves the journal's samples before it measures, so running a search again costs only what is new to it."""

    def __init__(self, supervisor: Supervisor, watch: Watcher) -> None:
        self._supervisor, self._journal, self._watch = supervisor, supervisor.journal, watch
        self._served: Counter[Setting] = Counter()

    def sample(self, setting: Setting, warmup: int, count: int) -> list[float]:
        first = self._served[setting]
        missing = first + count - len(self._journal.samples.get(setting, ()))
        if not self._supervisor.usable(setting):
            return []
        if missing > 0 and self._supervisor.measure(setting, warmup, missing, keep=True) is None:
            return []
        self._served[setting] += count
        samples = self._journal.samples[setting][first : first + count]
        self._watch(setting, samples)
        return samples


class Fresh:
    """Always measures."""

    def __init__(self, supervisor: Supervisor, overlap: bool = False) -> None:
        self._supervisor, self._overlap = supervisor, overlap

    def sample(self, setting: Setting, warmup: int, count: int) -> list[float]:
        samples = self._supervisor.measure(setting, warmup, count, self._overlap)
        return samples.slowest_us if samples else []
