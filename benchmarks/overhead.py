"""What `enable` adds to a guarded job's DeepEP calls, on the test double with its transfers taken out.

Run from the repository's root: python -m benchmarks.overhead
"""

import logging
import math
import os
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch

from tests.double.fresh import fresh_deep_ep
from tests.support.deep_ep_env import double_env
from tests.support.ranks import Ranks

LIMIT_US = 10
RELEASES = {"V1": "1", "V2": "2.1", "Hybrid-EP": "hybrid"}
_CALLS, _REPEATS = 50, 400
_FIRST = "first dispatch of a step"
_AXES = {  # few, as the tune is not what is measured
    "1": {"dispatch_nvl_chunk": [6], "combine_nvl_chunk": [4]},
    "2.1": {"num_qps": [5]},
    "hybrid": {"dispatch_chunk": [64], "combine_chunk": [64]},
}


def hollow_out(kind: type, outputs: dict[str, Any]) -> None:
    """Make the calls return at once, as the double's transfers vary by far more than is measured here."""
    for op in outputs:

        def method(*_: Any, _op: str = op, **__: Any) -> Any:
            return outputs[_op]

        method.__wrapped__ = getattr(kind, op)  # type: ignore[attr-defined]
        setattr(kind, op, method)


def hybrid_calls() -> dict[str, Callable[[], object]]:
    """Return Megatron's calls. They build no config here, so what steering that takes is left out."""
    import deep_ep

    from tests.frameworks import glue

    layer = glue.Hybrid(buffer=deep_ep.HybridEPBuffer(torch.distributed.group.WORLD, 256, 8, 4)).forward()
    buffer, x, handle, probs = layer.buffer, layer.x, layer.handle, layer.map.float()
    hollow_out(
        type(buffer), {"dispatch_with_permute": (x, None, None, None, handle), "combine_with_unpermute": (x, None)}
    )
    return {
        "dispatch": lambda: buffer.dispatch_with_permute(hidden=x, routing_map=layer.map, probs=probs, pad_multiple=16),
        "combine": lambda: buffer.combine_with_unpermute(hidden=x, handle=handle, pad_multiple=16),
        "dispatch with a handle": lambda: buffer.dispatch_with_permute(hidden=x, handle=handle, num_permuted_tokens=8),
    }


def calls_of(release: str) -> dict[str, Callable[[], object]]:
    """Return a layer's calls, each with what Megatron does before it: V1's getters and hints, or V2's formula."""
    from tests.frameworks import glue

    x, chosen, weights, _ = glue.routing(256)
    framework = (glue.V1() if release == "1" else glue.V2()).forward()
    buffer, handle = framework.buffer, framework.handle
    layout = buffer.get_dispatch_layout(chosen, 4) if release == "1" else None
    hollow_out(type(buffer), {"dispatch": (x, None, None, handle, None), "combine": (x, None, None)})

    def options() -> dict[str, Any]:
        if layout:
            framework.get_buffer()
        return {"previous_event": None, "allocate_on_comm_stream": False} | (
            {"async_finish": False} if layout else {"num_sms": buffer.get_theoretical_num_sms(4, 2)}
        )

    routed = {"topk_idx": chosen, "topk_weights": weights} | (
        {"num_tokens_per_rank": layout[0], "num_tokens_per_expert": layout[2], "is_token_in_rank": layout[3]}
        if layout
        else {"num_experts": 4}
    )
    return {
        "dispatch": lambda: buffer.dispatch(x, **routed, **options()),
        "combine": lambda: buffer.combine(x, handle, **options()),
        "dispatch with a handle": lambda: buffer.dispatch(x, handle=handle, **options()),
    }


def time_calls(calls: dict[str, Callable[[], object]], number: int, repeats: int) -> dict[str, float]:
    """Time the calls in turns. Each repeat is a step, whose first dispatch is timed apart, as the guard works in it."""
    import epautotune

    for call in calls.values():  # the switch tunes in these
        call()
    times_us, firsts_us, cores = dict.fromkeys(calls, math.inf), [], os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # ranks that ran at once could slow each other's core
    for _ in range(repeats):
        firsts_us.append(timeit.timeit(calls["dispatch"], timer=time.thread_time, number=1) * 1e6)
        for name, call in calls.items():
            took_s = timeit.timeit(call, timer=time.thread_time, number=number)
            times_us[name] = min(times_us[name], took_s / number * 1e6)
        epautotune.step()
    os.sched_setaffinity(0, cores)
    torch.distributed.barrier()
    return times_us | {_FIRST: statistics.median(firsts_us)}


def measure(release: str, cache_dir: str, number: int, repeats: int) -> dict[str, tuple[float, float]]:
    """Return each call's microseconds without and with the switch."""
    import epautotune

    logging.getLogger("epautotune").setLevel(logging.ERROR)
    with fresh_deep_ep(release):
        calls = hybrid_calls() if release == "hybrid" else calls_of(release)
        before = time_calls(calls, number, repeats)
        # With a stated baseline every call gets our settings, whichever wins. These fit the Buffer as it is.
        search = {"num_sms": [8, 16], "max_steps": 20, **_AXES[release]}
        quick = {"autotune_warmup": 0, "autotune_repeat": 2, "on_failure": "raise", "cache_dir": cache_dir}
        epautotune.enable({"deepep": {"num_sms": 16, "num_tokens": 8, "search": search, **quick}})
        after = time_calls(calls, number, repeats)
        assert epautotune.metrics()["epautotune/step_choice"] in ("comparing", "final")
        epautotune.shutdown()
    return {name: (before[name], after[name]) for name in before}


def print_table(calls: int = _CALLS, repeats: int = _REPEATS) -> float:
    """Print each call's times, and return the most microseconds that the switch added to a call within a step."""
    ranks, worst_us = Ranks(2, double_env()), 0.0
    print("| Call | Unpatched, us | Under `enable`, us | Added, us |\n|---|---|---|---|")
    try:
        with tempfile.TemporaryDirectory() as cache_dir:
            for title, release in RELEASES.items():
                for name, (before, after) in ranks.run(measure, release, cache_dir, calls, repeats)[0].items():
                    print(f"| {title} {name} | {before:.1f} | {after:.1f} | {after - before:.1f} |")
                    worst_us = max(worst_us, after - before) if name != _FIRST else worst_us
    finally:
        ranks.stop()
    return worst_us


if __name__ == "__main__":
    from benchmarks import overhead  # the ranks import `measure` by its module's name

    sys.exit(overhead.print_table() >= LIMIT_US)
