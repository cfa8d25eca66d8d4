"""The double's Hybrid-EP against a dense answer, and what it refuses, compiles and reallocates."""

import contextlib
import importlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist

from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.support.deep_ep_env import CallLog

TOKENS, HIDDEN, LOCAL = 8, 512, 4
DISPATCH_CHUNK, COMBINE_CHUNK = "NUM_OF_TOKENS_PER_CHUNK_DISPATCH_API", "NUM_OF_TOKENS_PER_CHUNK_COMBINE_API"


def inputs(rank):
    generator = torch.Generator().manual_seed(rank)
    probs = torch.rand(TOKENS, 2 * LOCAL, generator=generator)
    return torch.randint(8, (TOKENS, HIDDEN), generator=generator).bfloat16(), probs < 0.3, probs


@contextlib.contextmanager
def building(env=None, **settings):
    with fresh_deep_ep("hybrid", env, **settings), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        buffer_class = importlib.import_module("deep_ep").HybridEPBuffer
        yield lambda **options: buffer_class(dist.group.WORLD, HIDDEN, TOKENS, LOCAL, **options)


def dispatch(buffer, **changes):
    given = dict(zip(("hidden", "routing_map", "probs"), inputs(dist.get_rank()), strict=True))
    return buffer.dispatch_with_permute(**given | changes)


def round_trip(buffer, **variables):
    os.environ.update(variables)
    rows, *_, handle = dispatch(buffer)
    return buffer.combine_with_unpermute(hidden=rows, handle=handle)


def compare_with_dense(domain, pad, fused):
    rank, (x, chosen, probs) = dist.get_rank(), inputs(dist.get_rank())
    all_x, all_chosen, _ = map(torch.cat, zip(inputs(0), inputs(1), strict=True))
    mine = all_chosen[:, rank * LOCAL :][:, :LOCAL]
    wanted = [torch.cat([all_x[its], x.new_zeros(-int(its.sum()) % pad, HIDDEN)]) for its in mine.T]
    with building(ranks_per_host=domain) as build:
        buffer, modes = build(), {"pad_multiple": pad, "fuse_permute_dispatch": fused}
        rows, weights, _, counts, handle = dispatch(buffer, **modes)
        assert rows.equal(torch.cat(wanted))
        assert counts.tolist() == list(map(len, wanted))
        again = buffer.dispatch_with_permute(hidden=x, handle=handle, num_permuted_tokens=len(rows), **modes)
        assert again[0].equal(rows)
        assert again[3] is None
        summed, back = buffer.combine_with_unpermute(
            hidden=rows, probs=weights, handle=handle, pad_multiple=pad, fuse_unpermute_combine=fused
        )
        assert summed.equal(x * chosen.sum(1, keepdim=True))
        assert back.equal(probs * chosen)

        cut, *_, handle = dispatch(buffer, non_blocking=True, num_permuted_tokens=pad, pad_multiple=pad)
        assert cut.equal(rows[:pad])
        assert handle[-1].item() == 1
        spare, *_, handle = dispatch(buffer, non_blocking=True, num_permuted_tokens=len(rows) + pad, pad_multiple=pad)
        assert spare[len(rows) :].isnan().all()
        assert handle[-1].item() == 0

        fp8 = {"hidden": x.to(torch.float8_e4m3fn), "scaling_factor": x[:, :4].float(), "use_fp8": True}
        small, _, scales, *_ = dispatch(buffer, pad_multiple=pad, **fp8)
        assert small.bfloat16().equal(rows)
        assert scales.equal(rows[:, :4].float())

        rows, weights, _, handle = buffer.dispatch(x, routing_map=chosen, probs=probs)
        assert rows.equal(all_x[mine.any(1)])
        assert handle[4][: len(rows)].equal(mine[mine.any(1)])
        assert weights.shape == (len(rows), LOCAL * domain)
        assert buffer.combine(rows, handle=handle)[0].equal(x * chosen.view(TOKENS, 2, -1).any(2).sum(1, keepdim=True))


@pytest.mark.parametrize(("domain", "pad", "fused"), [(2, 1, False), (2, 4, True), (1, 4, False)])
def test_every_call_gives_the_dense_answer(ranks, domain, pad, fused):
    ranks(2).run(compare_with_dense, domain, pad, fused)


def first_tokens(buffer, count):
    x, chosen, _ = inputs(0)
    dispatch(buffer, hidden=x[:count], routing_map=chosen[:count], probs=None)


def reuse(buffer, **options):
    buffer.dispatch_with_permute(hidden=inputs(0)[0], handle=dispatch(buffer)[-1], **options)


def mix_handles(buffer):
    rows, *_, handle = [dispatch(buffer), dispatch(buffer)][dist.get_rank()]
    buffer.combine_with_unpermute(hidden=rows, handle=handle)


NO_EXPERT = {"routing_map": None, "topk_idx": torch.full((TOKENS, 1), -1), "num_of_experts": 2 * LOCAL}
MISTAKES = {
    "unequal token counts": ("hang", lambda buffer: first_tokens(buffer, 2 + 2 * dist.get_rank())),
    "handles of two dispatches": ("hang", mix_handles),
    "a misaligned last chunk": ("exc", lambda buffer: first_tokens(buffer, 3)),
    "an id of -1": ("trap", lambda buffer: dispatch(buffer, **NO_EXPERT)),
    "strided rows": ("abort", lambda buffer: dispatch(buffer, hidden=inputs(0)[0].repeat(1, 2)[:, ::2])),
    "BF16 probs": ("abort", lambda buffer: dispatch(buffer, probs=inputs(0)[2].bfloat16())),
    "FP8 without scales": ("abort", lambda buffer: dispatch(buffer, use_fp8=True)),
    "other experts than the map's": ("abort", lambda buffer: dispatch(buffer, num_of_experts_per_rank=2)),
    "a chunk that is no number": ("abort", lambda buffer: round_trip(buffer, **{DISPATCH_CHUNK: "big"})),
    "a dispatch chunk of 24": ("exc", lambda buffer: round_trip(buffer, **{DISPATCH_CHUNK: "24"})),
    "a combine chunk of 6": ("exc", lambda buffer: round_trip(buffer, **{COMBINE_CHUNK: "6"})),
    "a handle without its row count": ("exc", reuse),
    "too few rows for the handle": ("trap", lambda buffer: reuse(buffer, num_permuted_tokens=1)),
}


def make_mistake(name, env):
    with building(env) as build, pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: None)
        patch.setattr("os.abort", lambda: 1 / 0)  # the ranks serve other tests too
        kind, mistake = MISTAKES[name]
        with pytest.raises(ZeroDivisionError if kind == "abort" else (RuntimeError, TypeError)):
            mistake(build())


@own_double_only
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_ends_as_on_a_gpu(ranks, tmp_path, name):
    log = CallLog(tmp_path)
    ranks(2).run(make_mistake, name, log.env)
    assert [violation["kind"] for violation in log.events("violation")] == [MISTAKES[name][0]] * 2


def change_settings(env):
    with building(env) as build:
        buffer = build()
        round_trip(buffer)
        buffer.configurer.buffer_config.num_of_blocks_combine_api = 7
        round_trip(buffer)
        round_trip(buffer, **{COMBINE_CHUNK: "96"})
        round_trip(buffer, **{COMBINE_CHUNK: "64"})
        round_trip(build(load_cached_kernels=True))
        round_trip(build())


def test_what_a_new_setting_compiles_and_reallocates(ranks, tmp_path):
    log = CallLog(tmp_path)
    ranks(2).run(change_settings, log.env)
    seen = [event.get("kernel") or event["max_tokens"] for event in log.events("buffer", "compile", "realloc", rank=0)]
    every = ["scan", "dispatch", "combine"]
    assert seen == [512, *every, "combine", 576, *every, 576, "combine", 512, 512, *every]
    used = [(event["num_sms"], event["chunk"]) for event in log.events("combine", rank=0)]
    assert used == [(24, 64), (7, 64), (7, 96), (7, 64), (24, 64), (24, 64)]


def meet_a_planted_abort(env):
    with building(env) as build, pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.abort", lambda: 1 / 0)
        round_trip(build())
        with pytest.raises(ZeroDivisionError):
            round_trip(build(num_sms_combine_api=32))


@own_double_only
def test_an_abort_can_be_planted(ranks, tmp_path):
    log = CallLog(tmp_path, faults=[{"when": {"event": "combine", "num_sms": 32}, "kind": "abort"}])
    ranks(2).run(meet_a_planted_abort, log.env)
    assert len(log.events("fault", kind="abort")) == 2
