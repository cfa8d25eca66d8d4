"""What every back end owes its callers, as checks that run on each rank.

Every rank can rebuild all ranks' inputs from seeds, and so works out alone what it should get. Rows hold small whole
numbers and weights sixteenths, so every sum is exact in any order and no comparison needs a tolerance.
"""

from typing import NamedTuple

import torch

from epautotune.space.settings import Pair

_DIGITS = 16 ** torch.arange(5)  # a row starts with its token's number, in digits that FP8 holds exactly


class Case(NamedTuple):
    routing: str = "random"
    tokens: str = "equal"
    fp8: bool = False
    overlap: bool = False
    routes: int = 1


CASES = {
    "plain": Case(),
    "dropped-ids": Case(routing="dropped"),
    "rank-receives-nothing": Case(routing="spare-the-last-rank"),
    "nothing-is-sent": Case(routing="nowhere"),
    "unequal-tokens": Case(tokens="unequal"),
    "rank-has-no-tokens": Case(tokens="first-has-none"),
    "fp8": Case(routing="dropped", fp8=True),
    "overlap": Case(routing="dropped", overlap=True),
    "live-routes": Case(routing="dropped", tokens="unequal", fp8=True, overlap=True, routes=3),
}


class Batch:
    """All ranks' tokens in one table, as a single process would see them."""

    def __init__(self, work, case, rank, seed):
        rng, most, ranks = torch.Generator().manual_seed(seed), work.num_tokens, range(work.num_ranks)
        counts = {
            "equal": [most for _ in ranks],
            "unequal": [most // (r + seed + 1) + r for r in ranks],
            "first-has-none": [most if r else 0 for r in ranks],
        }[case.tokens]
        total = sum(counts)
        self.own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        self.x, self.gradient = torch.randint(-4, 5, (2, total, work.hidden), generator=rng, dtype=torch.bfloat16)
        self.x[:, : len(_DIGITS)] = torch.arange(total)[:, None] // _DIGITS % 16
        self.scales = torch.rand(total, work.hidden // 128, generator=rng)
        self.weights = torch.randint(1, 17, (total, work.top_k), generator=rng) / 16
        self.ids = torch.rand(total, work.num_experts, generator=rng).topk(work.top_k).indices
        dropped = {
            "random": torch.tensor(False),
            "dropped": torch.rand(self.ids.shape, generator=rng) < 0.5,
            "spare-the-last-rank": self.ids >= work.num_experts - work.local_experts,
            "nowhere": torch.tensor(True),
        }[case.routing]
        self.ids.masked_fill_(dropped, -1)
        self.owner = self.ids // work.local_experts


def _gain(rank):
    """What the experts of a rank multiply by, so that a row returned by the wrong rank shows."""
    return rank % 3 + 1


def _same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def _check_received(received, batch, work, rank, fp8):
    """Returns the token behind each row."""
    rows = received.x[0] if fp8 else received.x
    assert rows.dtype == (torch.float8_e4m3fn if fp8 else torch.bfloat16)
    rows = rows.cpu().to(torch.bfloat16)
    tokens = (rows[:, : len(_DIGITS)].long() * _DIGITS).sum(1)
    _same(tokens.sort().values, (batch.owner == rank).any(1).nonzero().flatten())
    _same(rows, batch.x[tokens])
    if fp8:
        _same(received.x[1], batch.scales[tokens])
    here = batch.owner[tokens] == rank
    _same(received.topk_idx, torch.where(here, batch.ids[tokens] % work.local_experts, -1))
    _same(received.topk_weights, batch.weights[tokens] * here)
    experts = range(rank * work.local_experts, (rank + 1) * work.local_experts)
    assert received.route.counts == [int((batch.ids == expert).sum()) for expert in experts]
    assert received.route.num_tokens == len(batch.x[batch.own])
    return tokens


def _summed(rows, batch, num_ranks):
    gains = sum((batch.owner == rank).any(1) * _gain(rank) for rank in range(num_ranks))
    return (rows * gains[:, None])[batch.own]


def check(backend, case, forward: Pair, backward: Pair):
    """A layer's four calls for each route. All routes are made first and undone in reverse, as in a deep model."""
    work, device, overlap = backend.target.workload, backend.device, case.overlap
    rank = backend.group.rank() if backend.group else 0
    batches = [Batch(work, case, rank, seed) for seed in range(case.routes)]

    def dispatch(batch):
        x, scales, ids, weights = (
            table[batch.own].to(device, copy=True) for table in (batch.x, batch.scales, batch.ids, batch.weights)
        )
        payload = (x.to(torch.float8_e4m3fn), scales) if case.fp8 else x
        return backend.dispatch(payload, ids, weights, forward.dispatch, overlap), (payload, ids, weights)

    def expert_output(table, tokens):
        return (table[tokens] * _gain(rank)).to(device)

    live = []
    backend.expect(forward.combine)
    for batch, (pending, (_, ids, weights)) in zip(batches, [dispatch(batch) for batch in batches], strict=True):
        received = pending.wait()
        tokens = _check_received(received, batch, work, rank, case.fp8)
        assert received.route.num_sms == forward.dispatch.num_sms
        _same(ids, batch.ids[batch.own])
        _same(weights, batch.weights[batch.own])
        ids.fill_(0)  # the caller may reuse its tensors, so a route must not depend on them
        combined = backend.combine(expert_output(batch.x, tokens), received.route, forward.combine, overlap=overlap)
        live.append((batch, tokens, received, combined))

    for batch, tokens, received, combined in reversed(live):
        rows, no_weights = combined.wait()
        _same(rows, _summed(batch.x, batch, work.num_ranks))
        assert no_weights is None
        gradient = batch.gradient[batch.own].to(device)
        _same(backend.redispatch(gradient, received.route, backward.dispatch, overlap).wait(), batch.gradient[tokens])
        returning = expert_output(batch.gradient, tokens)
        rows, weights = backend.combine(
            returning, received.route, backward.combine, received.topk_weights, overlap
        ).wait()
        _same(rows, _summed(batch.gradient, batch, work.num_ranks))
        _same(weights, (batch.weights * (batch.ids >= 0))[batch.own])
    backend.settle()
