"""A layer's four calls as torch.library ops, which checkpointing can save and the compiler can trace.

Every rank must make every call, whatever it received. The `link` ensures that: a one-element tensor that leads from
dispatch to combine, and whose gradient leads back. Without it autograd skips both backward calls on a rank whose
experts did not run, and inductor deletes a call that returns no rows.
"""

import contextlib
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from epautotune.cluster.channel import open_channel
from epautotune.errors import InputError, RunError
from epautotune.log import logger
from epautotune.moe import fp8
from epautotune.space.settings import Pair, round_up
from epautotune.state import STATE
from epautotune.transports.patch import in_backward
from epautotune.transports.protocol import Backend, Route

# The ranks of a group tell each other about their dispatches through the job's store, and never on the device.
# A rank that waits inside DeepEP cannot be interrupted, and the counts that its host receives have no room for a mark.
# So a rank that refuses a call posts why, lets `LOOK_EVERY_S` pass, and then takes part with no tokens. No peer's call
# ends before that, so each is due for a look at the store when it does.
LOOK_EVERY_S = 2.0
_LINGER_S = 10
_REVIEWS = (1, 4, 16, 64, 256, 1024)  # calls without `num_experts`, after which the ranks compare what was named
_CLEAR_CALLS = 8  # that name all of a smaller layer's experts and no others. Fewer may be a passing imbalance
_CHANCE = 1e-9  # below which an even router does not miss the upper experts


class Peers:
    """One back end's group. Its ranks make the same dispatches in the same order."""

    def __init__(self, backend: Backend) -> None:
        group, work = backend.group, backend.target.workload
        self.last_call = work.hidden, work.top_k, torch.get_default_dtype()
        self._ranks = dist.get_process_group_ranks(group) if group and group.size() > 1 else []
        self._store: dist.Store | None = None
        self._calls, self._looked_s = 0, -math.inf
        self._counts: list[list[int]] = []
        self._warned = False
        if self._ranks:
            with open_channel(members=self._ranks) as channel:  # whose keys no earlier start can have used
                self._store = channel.store

    def refuse(self, problem: str, take_part: Callable[[], object]) -> NoReturn:
        """Raise on this rank, once the others are out of their dispatch and know why."""
        if self._store is not None:
            self._calls += 1
            problem = f"on rank {dist.get_rank()}: {problem}"
            logger.error("%s", problem)  # now, in case the others make no call
            with contextlib.suppress(RuntimeError):  # a lost store or peer must not hide the cause
                self._store.compare_set(f"refused/{self._calls}", "", problem)
                time.sleep(1.05 * LOOK_EVERY_S)
                try:
                    take_part()
                finally:
                    self._part(self._store)
        raise InputError(problem) from None

    def hear(self, failed: bool = False) -> None:
        """After each dispatch that this rank did not refuse: raise if another did."""
        self._calls += 1
        now_s = time.monotonic()
        if self._store is None or not (failed or now_s - self._looked_s >= LOOK_EVERY_S):
            return
        self._looked_s, problem = now_s, None
        with contextlib.suppress(RuntimeError):  # training does not need the store
            if self._store.check([key := f"refused/{self._calls}"]):
                problem = self._store.get(key).decode()
                self._part(self._store)
        if problem:
            raise InputError(problem)

    def _part(self, store: dist.Store) -> None:
        """Wait until all have heard, as the first rank to end may take the store with it."""
        key, deadline_s = f"heard/{self._calls}", time.monotonic() + _LINGER_S
        store.add(key, 1)
        while store.add(key, 0) < len(self._ranks) and time.monotonic() < deadline_s:
            time.sleep(0.01)

    def review_experts(self, counts: list[int]) -> None:
        """Raise on all ranks if the calls that state no `num_experts` keep looking like those of a layer with fewer."""
        if not self._ranks or len(self._counts) >= _REVIEWS[-1]:
            return
        self._counts.append(counts)
        if len(self._counts) not in _REVIEWS:
            return
        with contextlib.suppress(RunError), open_channel(members=self._ranks) as channel:  # training needs no store
            calls = [list(itertools.chain(*call)) for call in zip(*channel.gather(self._counts), strict=True)]
            doubtful = [call[:fewer] for call in calls if (fewer := suspected_experts(call, len(self._ranks)))]
            if doubtful:
                problem = (
                    f"dispatch: {len(doubtful)} calls named only the first {len(doubtful[-1])} of the {len(calls[0])} "
                    "experts of setup(). A layer with fewer would send its tokens to the wrong experts. Pass dispatch "
                    "the layer's num_experts, even if its routing is only uneven."
                )
                if sum(map(all, doubtful)) >= _CLEAR_CALLS:
                    raise InputError(problem)
                if not self._warned:
                    logger.warning("%s", problem)
                self._warned = True
            channel.barrier()


def suspected_experts(counts: list[int], num_ranks: int) -> int:
    """Return the smaller expert count that a call's rows for each expert point to, or 0."""
    named = [expert for expert, rows in enumerate(counts) if rows]
    fewer = round_up(named[-1] + 1, num_ranks) if named else len(counts)
    return fewer if (fewer / len(counts)) ** sum(counts) < _CHANCE else 0


_PEERS: weakref.WeakKeyDictionary[Backend, Peers] = weakref.WeakKeyDictionary()


def peers_of(backend: Backend) -> Peers:
    """The first use for a back end is collective over its group."""
    if backend not in _PEERS:
        _PEERS[backend] = Peers(backend)
    return _PEERS[backend]


_serial = itertools.count(1)


def issue(entry: object) -> Tensor:
    """Return a ticket, a one-element CPU tensor, as which a Python object can travel through graphs.

    The entry lives as long as the ticket's storage, which checkpointing and compiled graphs keep under new tensors.
    Freeing it in the backward pass instead would leak under no_grad and break retain_graph.
    """
    key = next(_serial)
    ticket = torch.tensor([key], device="cpu")
    STATE.handles[key] = entry
    weakref.finalize(ticket.untyped_storage(), STATE.handles.pop, key, None)
    return ticket


def look_up(ticket: Tensor, consume: bool = False) -> Any:
    key = int(ticket.numpy()[0])
    if key not in STATE.handles:
        raise RunError(
            "this handle is no longer live. Wait on a combine only once, finish the backward pass before shutdown(), "
            "and let hooks that offload saved tensors pass CPU tensors through uncopied."
        )
    return STATE.handles.pop(key) if consume else STATE.handles[key]


class _Dispatched(NamedTuple):
    """The later calls use these, even if the process has moved on to other settings."""

    backend: Backend
    settings: Pair
    route: Route
    shape: torch.Size  # of the received rows


def _on_wire(x: Tensor, backend: Backend) -> Tensor:
    return x.to(backend.wire_dtype(x.dtype)).contiguous()


def _check_ids(topk_idx: Tensor, num_experts: int) -> None:
    """Refuse an id that is too large, which DeepEP would drop or write out of bounds."""
    message = f"dispatch: topk_idx must hold -1 or expert ids below {num_experts}. Check num_experts."
    valid = ((topk_idx >= -1) & (topk_idx < num_experts)).all()
    if valid.device.type != "cpu":
        torch._assert_async(valid, message)
    elif not valid.numpy():
        raise InputError(message)


def _count_dispatch(num_tokens: int, recorded: bool = False) -> None:
    """Tell the selector of a fresh dispatch, which may be the first on other settings."""
    if STATE.layer and in_backward():
        STATE.layer.backward(recomputes=True)
    elif STATE.layer:
        STATE.layer.forward(num_tokens, recorded)


def refuse(problem: str, like: tuple[int, int, torch.dtype], counted: bool = False) -> NoReturn:
    """Raise in place of a dispatch, on all ranks. `like` is the width, k and dtype of the others' call."""
    if not counted:
        _count_dispatch(0)
    (backend, settings), (hidden, top_k, dtype) = STATE.active(), like

    def take_part() -> None:
        x, weights = (torch.zeros(0, width, dtype=torch.float32, device=backend.device) for width in (hidden, top_k))
        payload = fp8.quantize(x) if backend.target.workload.fp8 else _on_wire(x.to(dtype), backend)
        backend.expect(settings.combine)
        backend.dispatch(payload, weights.long(), weights, settings.dispatch).wait()

    peers_of(backend).refuse(problem, take_part)


def _spread(topk_idx: Tensor, local_experts: int, places: int) -> Tensor:
    """Renumber the experts of a smaller layer, so that each rank's share takes the first of that rank's places."""
    if local_experts == places:
        return topk_idx
    return torch.where(topk_idx < 0, topk_idx, topk_idx + topk_idx // local_experts * (places - local_experts))


@torch.library.custom_op("epautotune::dispatch", mutates_args=())
def dispatch(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    local_experts: int,
    values: Tensor | None,
    scales: Tensor | None,
    stated: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the received rows, ids and weights, the counts, the ticket, the link, and the FP8 values and scales.

    Given `values` and `scales` it sends those in place of `x`, and the rows only carry the gradient: they have a shape
    but no content. The casts are left to the caller, where a compiler can fuse them. `stated` says that `local_experts`
    is the caller's word, and not an assumption.
    """
    _count_dispatch(len(x), x.requires_grad or topk_weights.requires_grad)
    backend, settings = STATE.active()
    work, peers = backend.target.workload, peers_of(backend)
    peers.last_call = x.shape[1], topk_idx.shape[1], x.dtype
    payload = _on_wire(x, backend) if values is None or scales is None else (values.contiguous(), scales.contiguous())
    try:
        _check_ids(topk_idx, local_experts * work.num_ranks)
        topk_idx = _spread(topk_idx, local_experts, work.local_experts)
        backend.expect(settings.combine)
        sent = payload, topk_idx.contiguous(), topk_weights.contiguous(), settings.dispatch
        got = STATE.transfer(lambda: backend.dispatch(*sent).wait(), rows=lambda got: len(got.topk_idx))
    except InputError as error:  # which comes before anything is sent
        refuse(str(error), peers.last_call, counted=True)
    except RuntimeError:
        peers.hear(failed=True)
        raise
    peers.hear()
    if not stated:
        peers.review_experts(got.route.counts)
    if STATE.recorder and not in_backward():
        STATE.recorder(topk_idx)
    if isinstance(got.x, tuple):
        rows, values, scales = x.new_empty_strided(got.x[0].shape, (0, 0)), got.x[0], got.x[1].contiguous()
    else:
        rows, values, scales = got.x.to(x.dtype), x.new_empty(0), x.new_empty(0)
    ticket = issue(_Dispatched(backend, settings, got.route, rows.shape))
    counts = torch.tensor(got.route.counts[:local_experts], dtype=torch.int64, device="cpu")
    return rows, got.topk_idx, got.topk_weights, counts, ticket, topk_weights.new_zeros(1), values, scales


@dispatch.register_fake
def _(x: Tensor, topk_idx: Tensor, topk_weights: Tensor, local_experts: int, values: Any, scales: Any, _: bool) -> Any:
    num_rows = torch.library.get_ctx().new_dynamic_size()

    def received(sent: Tensor | None) -> Tensor:
        return x.new_empty(0) if sent is None else sent.new_empty(num_rows, sent.shape[1])

    rows = received(x) if values is None else x.new_empty_strided((num_rows, x.shape[1]), (0, 0))
    counts, ticket = (topk_idx.new_empty(size, device="cpu") for size in (local_experts, 1))
    link = topk_weights.new_empty(1)
    return rows, received(topk_idx), received(topk_weights), counts, ticket, link, received(values), received(scales)


@torch.library.custom_op("epautotune::dispatch_backward", mutates_args=())
def dispatch_backward(
    grad_x: Tensor, grad_weights: Tensor, recv_topk_idx: Tensor, ticket: Tensor, link: Tensor, num_tokens: int
) -> tuple[Tensor, Tensor]:
    backend, settings, route, _ = look_up(ticket)
    # A transport may sum each slot over all ranks, so only the owner of the slot's expert may fill it.
    grad_weights = grad_weights.masked_fill(recv_topk_idx < 0, 0).contiguous()
    sent = _on_wire(grad_x, backend)
    rows, weights = STATE.transfer(lambda: backend.combine(sent, route, settings.combine, grad_weights).wait())
    return rows.to(grad_x.dtype), weights


@dispatch_backward.register_fake
def _(grad_x: Tensor, grad_weights: Tensor, idx: Tensor, ticket: Tensor, link: Tensor, num_tokens: int) -> Any:
    return grad_x.new_empty(num_tokens, grad_x.shape[1]), grad_weights.new_empty(num_tokens, grad_weights.shape[1])


# On a rank with no tokens both results are empty, and no link leads on from here.
torch.fx.node.has_side_effect(torch.ops.epautotune.dispatch_backward.default)


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # Never as attributes: a recomputed dispatch may order its rows anew, and only saved tensors are replaced.
    ctx.save_for_backward(output[1], output[4])
    ctx.mark_non_differentiable(*output[6:])
    ctx.num_tokens = inputs[0].shape[0]


def _differentiate_dispatch(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    recv_topk_idx, ticket = ctx.saved_tensors
    grad_x, grad_weights = dispatch_backward(grads[0], grads[2], recv_topk_idx, ticket, grads[5], ctx.num_tokens)
    return grad_x, None, grad_weights, None, None, None, None


dispatch.register_autograd(_differentiate_dispatch, setup_context=_save_dispatch)


@torch.library.custom_op("epautotune::combine_start", mutates_args=())
def combine_start(x: Tensor, ticket: Tensor, overlap: bool) -> Tensor:
    """Returns a ticket for the sums, so that nothing can read them before `combine_wait`."""
    backend, settings, route, shape = look_up(ticket)
    if x.shape != shape:
        raise InputError(
            f"combine: expert_output is {list(x.shape)}, and the handle's dispatch delivered {list(shape)}. "
            "Sum the outputs of a row's experts into one row, in the order of recv_x."
        )
    start = functools.partial(backend.combine, _on_wire(x, backend), route, settings.combine, overlap=overlap)
    return issue(STATE.transfer(start, getattr(backend, "buffer", None) if overlap else None))


@combine_start.register_fake
def _(x: Tensor, ticket: Tensor, overlap: bool) -> Tensor:
    return torch.empty_like(ticket)


@torch.library.custom_op("epautotune::combine_wait", mutates_args=())
def combine_wait(x: Tensor, plus: Tensor | None, link: Tensor, ticket: Tensor, started: Tensor, tokens: int) -> Tensor:
    """Taking `x` again gives it a gradient, and keeps a compiled graph from reusing it while it is being sent."""
    sums = look_up(started, consume=True).wait()[0].to(x.dtype)
    return sums if plus is None else sums.add_(plus)


@combine_wait.register_fake
def _(x: Tensor, plus: Tensor | None, link: Tensor, ticket: Tensor, started: Tensor, tokens: int) -> Tensor:
    return x.new_empty(tokens, x.shape[1])


@torch.library.custom_op("epautotune::combine_backward", mutates_args=())
def combine_backward(grad: Tensor, ticket: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    backend, settings, route, _ = look_up(ticket)
    if STATE.layer:
        STATE.layer.backward(recomputes=False)
    sent = _on_wire(grad, backend)
    rows = STATE.transfer(lambda: backend.redispatch(sent, route, settings.dispatch).wait())
    return rows.to(grad.dtype), grad.new_zeros(1, dtype=torch.float32)


@combine_backward.register_fake
def _(grad: Tensor, ticket: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    return grad.new_empty(num_rows, grad.shape[1]), grad.new_empty(1, dtype=torch.float32)


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[3])
    ctx.num_rows = inputs[0].shape[0]


def _differentiate_combine(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (ticket,) = ctx.saved_tensors
    grad_x, grad_link = combine_backward(grad, ticket, ctx.num_rows)
    return grad_x, grad if ctx.needs_input_grad[1] else None, grad_link, None, None, None


combine_wait.register_autograd(_differentiate_combine, setup_context=_save_combine)
