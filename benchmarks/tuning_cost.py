"""What a start costs on the test double: calls of `adaptive` against `grid`, and the time that a cache hit adds.

Run from the repository's root: python -m benchmarks.tuning_cost
"""

import logging
import os
import statistics
import tempfile
import time

from tests.support.deep_ep_env import CallLog, double_env
from tests.support.ranks import Ranks
from tests.tuning import planted


def time_setup(config: dict, env: dict[str, str]) -> tuple[str, float]:
    import torch.distributed as dist

    from epautotune import setup, shutdown

    logging.getLogger("epautotune").setLevel(logging.ERROR)
    os.environ.update(env)
    dist.barrier()
    began = time.perf_counter()
    source = setup(config, dist.group.WORLD).source
    elapsed_ms = (time.perf_counter() - began) * 1e3
    shutdown()
    return source, elapsed_ms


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


def main() -> None:
    ranks = Ranks(2, double_env())
    with tempfile.TemporaryDirectory() as folder:
        config, calls = planted.config(cache_dir=folder), {}
        for strategy in ("grid", "adaptive"):
            log = CallLog(folder)
            config["deepep"]["search"] = {"strategy": strategy, "budget_s": 3000}
            ranks.run(time_setup, config, log.env, timeout_s=3600)
            calls[strategy] = len(log.events("dispatch", "combine", rank=0))
        print(f"calls on the built-in axes: {calls}, a ratio of {calls['grid'] / calls['adaptive']:.1f}")

        added_ms, import_ms = [], []
        for _ in range(5):
            ranks.stop()  # a restarted job has new processes, with nothing warm
            bare_ms, imported_ms = map(max, zip(*ranks.run(time_buffer), strict=True))
            sources, elapsed_ms = zip(*ranks.run(time_setup, config, {}), strict=True)
            assert set(sources) == {"cache"}
            added_ms.append(max(elapsed_ms) - bare_ms)
            import_ms.append(imported_ms)
        print(f"a cache hit adds {statistics.median(added_ms):.0f} ms to building the Buffer (median of 5 new jobs)")
        print(f"importing the hook, once torch is loaded, takes {statistics.median(import_ms):.0f} ms")
    ranks.stop()


if __name__ == "__main__":
    main()
