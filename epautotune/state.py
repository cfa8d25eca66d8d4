"""What this process runs on: the buffer of our layer, and a selector for each shape."""

import atexit
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

from epautotune.cluster.channel import job_store
from epautotune.config.schema import Config
from epautotune.errors import RunError
from epautotune.live.decider import Lead
from epautotune.live.selector import Selector
from epautotune.results.format import Result
from epautotune.space.settings import Pair
from epautotune.transports.protocol import Backend
from epautotune.tuning.session import Session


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
    _lead: tuple[Lead, dist.Store | None] | None = None  # with the store that it uses

    def guard(self, selector: Selector, session: Session, tuned: Result) -> None:
        """Have the job's steps choose among a result's finalists. Every rank of the session calls this."""
        orders, lead = session.orders(), None
        if orders.leads:
            store = job_store() if dist.is_initialized() else None
            if self._lead and self._lead[1] is not store:  # the job has recovered on a new process group
                self._lead[0].close()
                self._lead = None
            self._lead = self._lead or (Lead(session.group.device), store)
            lead = self._lead[0]
        selector.guard(session, tuned, orders, lead)
        atexit.unregister(self.end_steps)
        atexit.register(self.end_steps)

    def end_steps(self) -> None:
        """Send every guarded shape home."""
        atexit.unregister(self.end_steps)
        for selector in filter(None, (self.layer, *self.selectors.values())):
            selector.close()
        if self._lead:
            self._lead[0].close()
        self._lead = None

    def active(self) -> tuple[Backend, Pair]:
        if self.backend is None or self.layer is None or self.layer.pair is None:
            raise RunError(
                "this rank has no expert-parallel back end. Call epautotune.setup(config, ep_group) on every rank "
                "before the first forward pass."
            )
        return self.backend, self.layer.pair

    def step(self) -> None:
        if self._lead:
            self._lead[0].counter.mark()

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
