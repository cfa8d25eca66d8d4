"""Recording the routing of a real run, to tune on it later."""

import base64
import contextlib
import functools
import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor

from epautotune.cluster.channel import job_store, open_channel
from epautotune.errors import InputError, RunError
from epautotune.files import check_writable
from epautotune.frameworks.watch import unseen
from epautotune.log import ensure_visible, logger
from epautotune.measure.routing import Recording
from epautotune.state import STATE
from epautotune.transports.installed import PACKAGES, Installed, find_deep_ep
from epautotune.transports.patch import Call, Patch, PatchPolicy, in_backward, intercepted
from epautotune.transports.registry import TRANSPORTS

_uses: Counter[str] = Counter()  # of each path in this process


class _Layers(NamedTuple):
    """Those whose calls make one recording."""

    ranks: tuple[int, ...]
    num_experts: int


@contextlib.contextmanager
def record_routing(path: str | os.PathLike[str], max_calls: int = 8) -> Iterator[None]:
    """Save the `topk_idx` of the block's last `max_calls` dispatches, for `[deepep.search] routing = path`.

    It sees `epautotune.dispatch` and any framework's DeepEP calls. Every rank of an expert-parallel group enters the
    block, and waits for no rank outside that group. Nothing leaves the device until the block ends.
    """
    ensure_visible()
    _check_path(path)
    _uses[os.fspath(path)] += 1
    calls: dict[_Layers, deque[Tensor]] = defaultdict(lambda: deque(maxlen=max_calls))
    totals: Counter[_Layers] = Counter()

    def keep(group: Any, num_experts: int, topk_idx: Tensor) -> None:
        layers = _Layers(_ranks_of(group), num_experts)
        totals[layers] += 1
        with unseen():
            calls[layers].append(topk_idx.detach().clone())

    def keep_own(topk_idx: Tensor) -> None:
        backend, _ = STATE.active()
        keep(backend.group, backend.target.workload.num_experts, topk_idx)

    def keep_theirs(patch: Patch, buffer: Any, call: Call, proceed: Callable[[], Any]) -> Any:
        recomputing = in_backward()
        if call.get("handle") is None and call.get("topk_idx") is not None and not recomputing:
            keep(getattr(buffer, "group", None), patch.dispatch_of(buffer, call).num_experts, call["topk_idx"])
        return proceed()

    with contextlib.ExitStack() as stack:
        for patch in _readers():
            stack.enter_context(intercepted(patch.kind, "dispatch", functools.partial(keep_theirs, patch)))
        stack.callback(setattr, STATE, "recorder", STATE.recorder)
        STATE.recorder = keep_own
        yield
    if not calls:
        logger.warning("this rank adds nothing to %s, as it ran no dispatch while recording", path)
    # One order on all ranks, as a rank may be in several groups.
    for layers in sorted(calls, key=lambda layers: (layers.ranks, -totals[layers], layers.num_experts)):
        with unseen():
            mine = [call.cpu().numpy().astype(np.int32) for call in calls[layers]]
        _save(path, layers, mine)


def _ranks_of(group: Any) -> tuple[int, ...]:
    if isinstance(group, dist.ProcessGroup):
        return tuple(dist.get_process_group_ranks(group))
    return (dist.get_rank() if dist.is_initialized() else 0,)


def _readers() -> Iterator[Patch]:
    """Yield a patch for each of DeepEP's buffer classes. It only reads calls: installed, it would also set them."""
    if STATE.backend is None:
        with contextlib.suppress(RunError):  # a framework may import DeepEP only in its first pass
            find_deep_ep()
    for installed in [Installed(module) for name in PACKAGES if (module := sys.modules.get(name))]:
        for transport in TRANSPORTS.values():
            if transport.releases and transport.patch.buffer_class(installed):
                yield transport.patch(transport, installed, PatchPolicy())


def _save(path: str | os.PathLike[str], layers: _Layers, mine: list[np.ndarray]) -> None:
    """Collective over the group. Its first rank writes, and an error there is everyone's."""
    with open_channel(members=layers.ranks) as channel:
        gathered = [channel.gather([call.shape, base64.b64encode(call.tobytes()).decode()]) for call in mine]
        if channel.leads:
            by_rank = [
                [np.frombuffer(base64.b64decode(text), np.int32).reshape(shape) for shape, text in calls]
                for calls in zip(*gathered, strict=True)
            ]
            _write(path, layers, by_rank)
        channel.barrier()


def _write(path: str | os.PathLike[str], layers: _Layers, by_rank: list[list[np.ndarray]]) -> None:
    if not any(call.size for calls in by_rank for call in calls):
        logger.warning("%s is not written, as no token was dispatched while recording", path)
        return
    name, given = f"rank{layers.ranks[0]}-{layers.num_experts}experts", Path(path)
    claim = f"epautotune/recording/{_uses[os.fspath(path)]}/{path}"
    if job_store().compare_set(claim, "", name).decode() != name and not given.is_char_device():
        path = given.with_name(f"{given.stem}.{name}{given.suffix}")
    try:
        Recording.of(by_rank, layers.num_experts).save(path)
    except OSError as error:
        raise RunError(f"{path}: the routing cannot be written ({error.strerror}). Choose another path.") from None
    logger.info(
        "wrote the routing of %d experts on the group of rank %d to %s", layers.num_experts, layers.ranks[0], path
    )


def _check_path(path: str | os.PathLike[str]) -> None:
    """The writer's verdict is everyone's, or the others would be left waiting in their first dispatch."""
    if STATE.backend is None and dist.is_initialized():
        try:
            check_writable(path)
        except InputError as error:  # neither the group nor its writer is known yet
            logger.warning("%s", error)
        return
    with open_channel(members=_ranks_of(STATE.backend and STATE.backend.group)) as channel:
        if channel.leads:
            check_writable(path)
        channel.barrier()
