"""What a start costs on the test double: calls of `adaptive` against `grid`, and the time that a cache hit adds.

Run from the repository's root: python -m benchmarks.tuning_cost
"""

import logging
import os
import statistics
import sys
import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

from tests.support.deep_ep_env import CallLog, double_env
from tests.support.ranks import Ranks
from tests.tuning import planted

HIT_LIMIT_MS = 100
JOBS = 5
_STARTS_A_PROCESS = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system")  # Python's audit events


class Cost(NamedTuple):
    source: str
    setup_ms: float
    round_ms: float  # of that, in the calls and the checks of their output
    children: int


def time_setup(config: dict, env: dict[str, str]) -> Cost:
    import torch.distributed as dist

    from epautotune import setup, shutdown
    from epautotune.measure.probe import Probe

    logging.getLogger("epautotune").setLevel(logging.ERROR)
    os.environ.update(env)
    run, rounds_s, children = Probe.run, [], []
    sys.addaudithook(lambda event, _: children.append(event) if event in _STARTS_A_PROCESS else None)

    def timed_run(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        measured = run(*args, **kwargs)
        rounds_s.append(time.perf_counter() - began)
        return measured

    with mock.patch.object(Probe, "run", timed_run):
        dist.barrier()
        began = time.perf_counter()
        source = setup(config, dist.group.WORLD).source
        elapsed_s = time.perf_counter() - began
    shutdown()
    return Cost(source, elapsed_s * 1e3, sum(rounds_s) * 1e3, len(children))


def time_buffer() -> tuple[float, float]:
    """Milliseconds to build a bare Buffer, and then to import epautotune's hook."""
    import deep_ep
    import torch.distributed as dist

    dist.barrier()
    began = time.perf_counter()
    buffer = deep_ep.Buffer(dist.group.WORLD, 2**20, explicitly_destroy=True)
    built = time.perf_counter()
    import epautotune.hook  # noqa: F401

    imported = time.perf_counter()
    buffer.destroy()
    return (built - began) * 1e3, (imported - built) * 1e3


def compare_strategies(ranks: Ranks, folder: str) -> None:
    config, calls = planted.config(cache_dir=folder), {}
    for strategy in ("grid", "adaptive"):
        log = CallLog(folder)
        config["deepep"]["search"] = {"strategy": strategy, "budget_s": 3000}
        ranks.run(time_setup, config, log.env, timeout_s=3600)
        calls[strategy] = len(log.events("dispatch", "combine", rank=0))
    print(f"calls on the built-in axes: {calls}, a ratio of {calls['grid'] / calls['adaptive']:.1f}")


def time_hits(ranks: Ranks, folder: str) -> bool:
    """Print what a cache hit costs in a new job, and say whether that keeps to the limits."""
    config = planted.config(cache_dir=folder)
    tune = ranks.run(time_setup, config, planted.slow_elsewhere(folder).env)  # a baseline that is kept gets no check
    figures, calls, children = [], set(), 0
    for _ in range(JOBS):
        ranks.stop()  # a restarted job has new processes, with nothing warm
        log = CallLog(folder)
        bare_ms, import_ms = map(max, zip(*ranks.run(time_buffer), strict=True))
        costs = ranks.run(time_setup, config, log.env)
        assert {cost.source for cost in costs} == {"cache"}
        added_ms = max(cost.setup_ms - cost.round_ms for cost in costs) - bare_ms
        figures.append((max(cost.round_ms for cost in costs), added_ms, import_ms))
        calls.add(len(log.events("dispatch", "combine", rank=0)))
        children += sum(cost.children for cost in costs)
    round_ms, added_ms, import_ms = map(statistics.median, zip(*figures, strict=True))
    print(f"a cache hit, as the median of {JOBS} new jobs:")
    print(f"  its checked round of {' or '.join(map(str, sorted(calls)))} calls takes {round_ms:.0f} ms")
    print(f"  besides that round, it adds {added_ms:.0f} ms to building the Buffer (the limit is {HIT_LIMIT_MS} ms)")
    print(f"  the {JOBS} hits started {children} processes, and the tune {sum(cost.children for cost in tune)}")
    print(f"importing the hook, once torch is loaded, takes {import_ms:.0f} ms")
    return added_ms < HIT_LIMIT_MS and not children


def main() -> int:
    ranks = Ranks(2, double_env())
    try:
        with tempfile.TemporaryDirectory() as folder:
            compare_strategies(ranks, folder)
            return int(not time_hits(ranks, folder))
    finally:
        ranks.stop()


if __name__ == "__main__":
    sys.exit(main())
