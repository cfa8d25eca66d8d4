"""The settings and the buffer that the layer uses. The settings change only where a step begins."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from epautotune.config.schema import Config
from epautotune.errors import RunError
from epautotune.results.format import Result
from epautotune.space.settings import Pair
from epautotune.steps.board import Board
from epautotune.steps.stepper import Stepper
from epautotune.transports.protocol import Backend


@dataclass
class _State:
    backend: Backend | None = None  # None before setup(), and on a rank with no MoE layer
    settings: Pair | None = None
    result: Result | None = None
    config: Config | None = None
    learnt: Result | None = None  # under `enable`: that of the first shape
    stepper: Stepper | None = None  # where finalists take turns in the job's steps, or have done so
    board: Board | None = None  # on a rank with no experts, until it has read the others' choice there
    handles: dict[int, Any] = field(default_factory=dict)  # live dispatches, by id
    recorder: Callable[[Tensor], None] | None = None  # is shown the topk_idx of every forward dispatch
    on_shutdown: list[Callable[[], None]] = field(default_factory=list)

    @property
    def shown(self) -> Result | None:
        """The result in force: that of the last `apply`, or else of `enable` or `setup`."""
        own = self.stepper.result if self.stepper else self.learnt or self.result
        return next((held.result for held in reversed(self.on_shutdown) if hasattr(held, "result")), own)

    def end_steps(self) -> None:
        if self.stepper:
            self.stepper.close()
        self.stepper = None

    def active(self) -> tuple[Backend, Pair]:
        if self.backend is None or self.settings is None:
            raise RunError(
                "this rank has no expert-parallel back end. Call epautotune.setup(config, ep_group) on every rank "
                "before the first forward pass."
            )
        return self.backend, self.settings

    @contextlib.contextmanager
    def using(self, backend: Backend, settings: Pair) -> Iterator[None]:
        """Run new dispatches on another back end or other settings, for comparisons."""
        before = self.backend, self.settings, self.stepper
        self.backend, self.settings, self.stepper = backend, settings, None
        try:
            yield
        finally:
            self.backend, self.settings, self.stepper = before


STATE = _State()
