"""Finding where steps begin: at the first forward dispatch after an optimizer's step, or after `epautotune.step()`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from epautotune.transports.patch import in_backward

# Since the last boundary, after which none is expected: accumulating over more micro-batches is rare.
_MOST_PASSES, _MOST_FORWARDS = 512, 2**16


@dataclass
class CallCounts:
    """The dispatches of one step."""

    forwards: int = 0
    backwards: int = 0  # recomputations too
    passes: int = 0  # turns from backward to forward
    tokens: int = 0


class Boundaries:
    """Counts one rank's dispatches. An optimizer's hook is only a hint: it may fire many times a step, or never."""

    def __init__(self) -> None:
        self.current = CallCounts()
        self.forwards = 0
        self.lengths: list[int] = []  # of the steps so far, in forward dispatches
        self.doubled = False  # the last step had twice the work of the one before, as when a hook was skipped
        self._backwards = 0
        self._parameters: dict[int, int] = {}  # by optimizer
        self._marked = self._told = self._after_backward = False
        self._hook = register_optimizer_step_post_hook(self._stepped)

    def _stepped(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        # One that steps during a backward pass, or before it, ends no step: recomputations may be due.
        if self._after_backward and not self._told and not in_backward():
            self._marked = True
            if not self.lengths:
                groups = getattr(optimizer, "param_groups", ())
                self._parameters[id(optimizer)] = sum(p.numel() for group in groups for p in group["params"])

    def mark(self) -> None:
        self._told, self._marked = True, self.current.forwards > 0

    def backward(self) -> None:
        self.current.backwards += 1
        self._after_backward = True

    def forward(self, num_tokens: int) -> CallCounts | None:
        """Count a forward dispatch. If it begins a step, return the step before."""
        ended = self.current if self._marked else None
        if ended:
            self.current = CallCounts()
            self.lengths.append(ended.forwards)
            self.doubled = len(self.lengths) > 2 and not self._told and ended.backwards == 2 * self._backwards
            self._backwards = ended.backwards
        self.forwards += 1
        self.current.forwards += 1
        self.current.passes += self._after_backward
        self.current.tokens += num_tokens
        self._marked = self._after_backward = False
        return ended

    @property
    def parameters(self) -> int:
        """How many parameters this rank's optimizers held in the first step."""
        return sum(self._parameters.values())

    @property
    def between_steps(self) -> bool:
        return self._marked

    @property
    def lost(self) -> bool:
        return self.current.passes > _MOST_PASSES or self.current.forwards > _MOST_FORWARDS

    @property
    def never_found(self) -> bool:
        return not self.lengths and not self._marked and max(self.current.passes, self.forwards // 16) > 1

    def predict(self) -> tuple[int, bool]:
        """Return the forward dispatch at which the next step should begin, and whether that is only a guess."""
        so_far, length = self.current.forwards, self.lengths[-1] if self.lengths else 0
        if so_far > length:
            return self.forwards + so_far, True
        return self.forwards - so_far + length + 1, so_far > 1 or self.lengths[-2:] != [length, length]

    def close(self) -> None:
        self._hook.remove()
