"""What this process runs on: the buffer of our layer, and a selector for each shape."""

import atexit
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from epautotune.cluster.channel import job_store
from epautotune.config.schema import Config
from epautotune.errors import RunError
from epautotune.live.breakdown import Sampler
from epautotune.live.selector import Job, Selector
from epautotune.results.format import Result
from epautotune.space.settings import Pair
from epautotune.transports.protocol import Backend
from epautotune.tuning.deaths import MARK
from epautotune.tuning.session import Session

T = TypeVar("T")


@dataclass
class _State:
    config: Config | None = None  # of `setup`
    result: Result | None = None  # that `setup` returned
    backend: Backend | None = None  # None before setup(), and on a rank with no MoE layer
    layer: Selector | None = None  # of our layer's calls on that back end
    selectors: dict[object, Selector] = field(default_factory=dict)  # of a framework's calls, by shape
    handles: dict[int, Any] = field(default_factory=dict)  # live dispatches, by id
    recorder: Callable[[Tensor], None] | None = None  # is shown the topk_idx of every forward dispatch
    on_shutdown: list[Callable[[], None]] = field(default_factory=list)
    job: Job | None = None  # once something trains
    _store: dist.Store | None = None  # that `job` uses

    def guard(self, selector: Selector, session: Session, tuned: Result | None) -> None:
        """Follow the job's steps, and have them choose among the finalists of `tuned`. For all ranks of a session."""
        store, group = job_store() if dist.is_initialized() else None, session.group
        if self.job and self._store is not store:  # the job has recovered on a new process group
            self.job.close()
            self.job = None
        if self.job is None:
            sampler = Sampler(group.device, session.expert_ranks, group.channel.rank, session.start)
            self.job, self._store = Job(group.device, sampler), store
            atexit.unregister(self.end_steps)
            atexit.register(self.end_steps)
        selector.follow(self.job, session)
        if tuned:
            selector.guard(tuned, session.orders())

    def end_steps(self) -> None:
        """Send every guarded shape home."""
        atexit.unregister(self.end_steps)
        if self.job:
            self.job.close()
        self.job = self._store = None

    def transfer(self, make: Callable[[], T], buffer: Any = None, rows: Callable[[T], int] = lambda _: 0) -> T:
        """Make one of DeepEP's calls. `rows` counts what it has received."""
        try:
            return self.job.sampler.timed(make, buffer, rows) if self.job and self.job.sampler.sampling else make()
        except RuntimeError:
            MARK.note(failed=True)
            raise

    def active(self) -> tuple[Backend, Pair]:
        if self.backend is None or self.layer is None or self.layer.pair is None:
            raise RunError(
                "this rank has no expert-parallel back end. Call epautotune.setup(config, ep_group) on every rank "
                "before the first forward pass."
            )
        return self.backend, self.layer.pair

    def step(self) -> None:
        if self.job:
            self.job.counter.mark()
        for selector in (self.layer, *self.selectors.values()):
            if selector and selector.warmup:
                selector.warmup.step_ended()

    @contextlib.contextmanager
    def using(self, backend: Backend, settings: Pair) -> Iterator[None]:
        """Run new dispatches on another back end or other settings, for comparisons."""
        before = self.backend, self.layer
        self.backend, self.layer = backend, Selector(backend.device, pair=settings)
        try:
            yield
        finally:
            self.backend, self.layer = before


STATE = _State()
