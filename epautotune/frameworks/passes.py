"""Telling when a layer may change its settings: a forward pass and its recomputation must have the same."""

import contextlib

import torch
import torch.distributed as dist

from epautotune.cluster.channel import Relayed, open_channel
from epautotune.steps.boundaries import Boundaries
from epautotune.transports.patch import in_backward

_MOST_UNANSWERED = 256  # forward dispatches before any backward pass, after which none is expected


class OpenPasses:
    """Counts the forward dispatches that have had no backward pass. The count is equal throughout a group."""

    def __init__(self) -> None:
        self.differentiated = False  # autograd has made a dispatch, so this job does not only serve
        self._unanswered = 0
        self._answered = self._after_backward = False
        self._boundaries: Boundaries | None = None  # only while settings wait, as it hooks every optimizer

    @property
    def none_due(self) -> bool:
        return self._unanswered == 0 or (self._unanswered >= _MOST_UNANSWERED and not self._answered)

    @property
    def step_may_have_ended(self) -> bool:
        return self._after_backward and not self.none_due

    def forward(self) -> None:
        self._unanswered += not torch.is_inference_mode_enabled()
        self._after_backward = False
        if self._boundaries:
            self._boundaries.forward(0)

    def backward(self) -> None:
        self._unanswered = max(self._unanswered - 1, 0)
        self._answered = self._after_backward = True
        self.differentiated = self.differentiated or in_backward()
        if self._boundaries:
            self._boundaries.backward()

    def look_for_step(self, group: dist.ProcessGroup) -> None:
        """Forget the open passes, as an evaluation leaves them, if every rank's optimizer has stepped. Collective."""
        self._boundaries = self._boundaries or Boundaries()
        # Training does not need the store.
        with contextlib.suppress(Relayed), open_channel(members=dist.get_process_group_ranks(group)) as channel:
            if all(channel.all_gather(self._boundaries.between_steps)):
                self.forget()

    def forget(self) -> None:
        """Note that a step begins, so passes that had no backward pass will get none."""
        self._unanswered = 0

    def stop_looking(self) -> None:
        if self._boundaries:
            self._boundaries.close()
        self._boundaries = None
