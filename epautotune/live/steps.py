"""Finding a job's steps and timing them. One begins at the first forward dispatch after an optimizer has stepped."""

import time
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from epautotune.transports.patch import in_backward

_DOUBTS = 2  # times that an optimizer may step over open passes before they are taken to need no backward pass
_NEVER = -1


class Moment:
    """When the device reaches this point. The host runs ahead, and its clock would blur a step into the next."""

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        self._host_s = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record(stream)

    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def since_s(self, earlier: "Moment") -> float:
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._host_s - earlier._host_s


@dataclass
class _Optimizer:
    node: int = 0  # the number that autograd had reached when it last stepped
    doubts: int = _DOUBTS  # that are left, or `_NEVER` once it has stepped between a pass and its recomputation


class StepCounter:
    """Counts one process's steps. An optimizer's hook is only a hint: it may fire many times a step, or never."""

    def __init__(self) -> None:
        self.step = 0
        self.forwards = self.tokens = 0  # of this step
        self._lengths = deque([0, 0], maxlen=2)
        self._open = 0  # passes that autograd has recorded and not yet run backward
        self.marked = self._told = False
        self._optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Optimizer] = weakref.WeakKeyDictionary()
        self._hook = register_optimizer_step_post_hook(torch._disable_dynamo(lambda one, *_: self._stepped(one)))

    def _stepped(self, optimizer: torch.optim.Optimizer) -> None:
        known = self._optimizers.setdefault(optimizer, _Optimizer())
        if self._told or in_backward() or known.doubts == _NEVER:
            return
        known.node = torch.autograd._get_sequence_nr()
        if self._open and known.doubts:
            known.doubts -= 1
        else:
            self.marked, self._open = True, 0

    def mark(self) -> None:
        """End the step, as `epautotune.step()` does. From now on no optimizer does."""
        self._told = self.marked = True

    def backward(self, recomputes: bool) -> None:
        """Count a dispatch of a backward pass, or of a recomputation."""
        self.marked = self.marked and self._told
        if not recomputes:
            self._open = max(self._open - 1, 0)
        elif node := torch._C._current_autograd_node():
            for known in self._optimizers.values():
                if node._sequence_nr() < known.node:
                    known.doubts = _NEVER

    def forward(self, num_tokens: int, recorded: bool) -> int | None:
        """Count a forward dispatch. If it begins a step, return the tokens of the step before."""
        ended = None
        if self.marked and self.forwards:
            # A group that skips an update, as after an overflow, must still count as the others do.
            doubled = not self._told and all(self.forwards == 2 * length for length in self._lengths)
            self._lengths.append(self.forwards)
            self.step, ended, self.forwards, self.tokens = self.step + 1 + doubled, self.tokens, 0, 0
        self.marked = False
        self.forwards += 1
        self.tokens += num_tokens
        self._open += recorded
        return ended

    @property
    def overdue(self) -> bool:
        """Tell whether this step has more forward dispatches than the one before."""
        return self.forwards > self._lengths[-1]

    def close(self) -> None:
        self._hook.remove()
