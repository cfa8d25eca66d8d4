"""Recording the routing of a real run, to tune on it later."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from epautotune.errors import InputError, RunError
from epautotune.files import check_writable
from epautotune.log import logger
from epautotune.measure.recorded import Recording
from epautotune.state import STATE


@contextlib.contextmanager
def record_routing(path: str | os.PathLike[str], max_calls: int = 8) -> Iterator[None]:
    """Save the `topk_idx` of the block's last `max_calls` dispatches, for `[deepep.search] routing = path`.

    Every rank of the expert-parallel group enters the block. Nothing leaves the device until it ends.
    """
    backend, _ = STATE.active()
    _check_path(path, backend.group)
    calls: deque[Tensor] = deque(maxlen=max_calls)
    previous, STATE.recorder = STATE.recorder, lambda topk_idx: calls.append(topk_idx.detach().clone())
    try:
        yield
    finally:
        STATE.recorder = previous
    if not calls:
        logger.warning("%s is not written, as no dispatch ran while recording", path)
        return
    num_experts = backend.target.workload.num_experts
    mine = [call.masked_fill((call < 0) | (call >= num_experts), -1).int().cpu().numpy() for call in calls]
    by_rank: list[Any] = [mine]
    if backend.group is not None:
        by_rank *= backend.group.size()
        dist.all_gather_object(by_rank, mine, backend.group)
        if backend.group.rank() != 0:
            return
    try:
        Recording.of(by_rank, num_experts).save(path)
    except OSError as error:
        raise RunError(f"{path}: the routing cannot be written ({error.strerror}). Choose another path.") from None


def _check_path(path: str | os.PathLike[str], group: dist.ProcessGroup | None) -> None:
    """The writer's verdict is everyone's, or the others would be left waiting in their first dispatch."""
    verdict: list[str | None] = [None]
    if group is None or group.rank() == 0:
        try:
            check_writable(path)
        except InputError as error:
            verdict[0] = str(error)
    if group is not None:
        dist.broadcast_object_list(verdict, dist.get_global_rank(group, 0), group)
    if verdict[0]:
        raise InputError(verdict[0])
