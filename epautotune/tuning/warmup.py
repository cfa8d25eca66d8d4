"""Compiling and checking a finalist's kernels in the job, at the end of the first step that asks for them.

A call compiles its own kernels and holds the GIL meanwhile, and Hybrid-EP reads none that another process has built.
Within a step each pipeline stage would wait for the compiles of all before it. At the step's end all compile at once.
"""

import contextlib
import functools
from collections.abc import Iterable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from epautotune.errors import RunError
from epautotune.log import logger
from epautotune.measure.probe import probe_for, working_bytes
from epautotune.measure.routing import skewed
from epautotune.results.cache import withdraw
from epautotune.results.format import Result
from epautotune.space.settings import Pair, Setting
from epautotune.transports.patch import in_backward, is_capturing
from epautotune.transports.protocol import Backend, largest
from epautotune.tuning.session import Session, timeout_s


class Warmup:
    """Keeps one shape's finalists from running before they are compiled. All ranks of a session make one."""

    def __init__(self, session: Session, tuned: Result, home: Pair) -> None:
        self._session, self._tuned, self._orders = session, tuned, session.orders()
        self._cold = {s for pair in tuned.untried for s in pair if s not in home}
        self._asked: Pair | None = None
        self._hook: RemovableHandle | None = None
        self._closed = False

    def ready(self, pair: Pair) -> bool:
        """Tell whether a pair may run, or else see to it at the step's end. A group's ranks ask at the same call."""
        if (cold := not self._cold.isdisjoint(pair)) and not self._closed:
            hook = torch._disable_dynamo(lambda *_: self.step_ended())
            self._asked, self._hook = pair, self._hook or register_optimizer_step_post_hook(hook)
        return not cold

    def close(self) -> None:
        self._asked, self._closed = None, True
        if self._hook:
            self._hook.remove()

    def step_ended(self) -> None:
        if self._asked is None or in_backward() or is_capturing(self._session.group.device):
            return
        pair, self._asked, backend = self._asked, None, self._session.backend_in_use()
        if backend is None or backend.group is None:
            return
        group, device = backend.group, backend.device
        torch.zeros(1, device=device).item()  # so that no collective of the job's is open on some ranks only
        limit_s = timeout_s(group, device) / 2  # a rank without experts has to wait the compiles out
        count = self._orders.agree(sum(self._compile_s(pair[:count]) < limit_s for count in (1, 2)))
        if self._cold.isdisjoint(settings := pair[: count or 0]):
            problem = f"a rank was not at the step's end, or compiling one would take over {limit_s:.0f} s"
        elif largest(_spare_bytes(device) < working_bytes(backend.target.workload, type(backend)), group, device):
            problem = "too little GPU memory is free to check one"
        elif self._is_wrong(backend, pair, settings):
            problem = f"{pair} gave a wrong answer"
        else:
            self._cold -= {*settings}
            return
        self._closed = True
        if self._orders.leads:
            logger.warning("no further settings are tried in this start, as %s", problem)

    def _compile_s(self, settings: Iterable[Setting]) -> float:
        target, kernel_s = self._session.group.target, (self._tuned.tuning and self._tuned.tuning.kernel_s) or 0
        kernels = (target.transport.kernels(target, setting.op) for setting in settings if setting in self._cold)
        return kernel_s * sum(each + per_count for each, per_count, _ in kernels)

    def _is_wrong(self, backend: Backend, pair: Pair, settings: Iterable[Setting]) -> bool:
        group, cache, deepep = backend.group, self._session.cache, self._session.config.deepep
        assert group is not None
        failed = functools.partial(withdraw, deepep, self._tuned, f"{pair} failed its check")
        try:
            with cache.checking() if cache else contextlib.nullcontext(), torch.no_grad():
                probe = probe_for(backend, skewed(backend.target.workload, group.rank(), 0), timed=False)
                probe.pair = pair
                faults = [probe.run(setting, 1, 0).wrong for setting in settings]
                wrong = largest(any(faults), group, backend.device)
        except RuntimeError as error:
            failed()
            raise RunError(f"{pair} failed its check ({error}). Start again: it will not be used.") from error
        if wrong and self._orders.leads:
            failed()
        return bool(wrong)


def _spare_bytes(device: torch.device) -> float:
    """Count what torch's allocator can hand out. In a running job it holds most of that already."""
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
