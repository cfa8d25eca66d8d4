"""The real lead (cache, journal, supervisor, search) over workers that only pretend, so its logic runs in no time."""

import contextlib
import random
import time
from unittest import mock

import torch

from epautotune.cluster.channel import open_channel
from epautotune.config.load import load_config
from epautotune.config.schema import target_of
from epautotune.results.format import Environment, Traffic
from epautotune.space.target import Gpu
from epautotune.transports.registry import transport_named
from epautotune.tuning import group as groups
from epautotune.tuning.session import Session
from epautotune.workers.pool import WorkerPool
from epautotune.workers.worker import Close, Failure, Kill, Measured, Open, Opened, Reply, Start, Started

SMALL_GRID = {"num_sms": [16, 32], "dispatch_nvl_chunk": [8, 16, 24], "combine_nvl_chunk": [2, 8]}
TRANSFER_GRID = SMALL_GRID | {"objective": "transfer"}


def bowl(setting, overlap):
    """Fastest with many SMs, dispatch chunk 16 and combine chunk 8."""
    return 32000 / setting.num_sms * (1 + abs(setting.nvl_chunk - (16 if setting.op == "dispatch" else 8)) / 20)


class Workers:
    """`fault(setting)` returns a failure's kind or None. Time passes only as the workers say."""

    backend = "deepep-v1"

    def __init__(self, time_us=bowl, fault=None, free_bytes=None, open_fault=None, start_fault=None, noise=0.01):
        self.time_us, self.fault, self.free_bytes, self.noise = time_us, fault, free_bytes, noise
        self.open_fault, self.start_fault = open_fault, start_fault
        self.rng = random.Random(0)
        self.now_s, self.starts, self.size = 0.0, 0, None
        self.alive, self.routed = False, set()
        self.trials = []  # (setting, the Buffer's size, the generation)

    def run(self, request, channel):
        if isinstance(request, Kill | Close):
            self.alive, self.size = False, None
            return Reply()
        if isinstance(request, Start):
            self.alive, self.starts = True, self.starts + 1
            fault = self.start_fault() if callable(self.start_fault) else self.start_fault
            return self.spend(5, request) or self.failure(fault) or Started(self.free_bytes, {})
        assert self.alive, "a request went to workers that had failed"
        if isinstance(request, Open):
            assert not (self.size and self.size.rdma_bytes), "NVSHMEM was initialised twice"
            self.size, self.routed = request.size, set()
            failure = self.failure(self.open_fault and self.open_fault(self.size))
            return failure or Opened(self.target.num_nodes, {}, Traffic(nvl_bytes=1))
        setting = request.setting
        assert self.size.covering(self.target.size([setting])) == self.size
        assert setting.op == "dispatch" or setting.num_sms in self.routed
        self.trials.append((setting, self.size, self.starts))
        self.routed.add(setting.num_sms)
        half = self.time_us(setting, request.overlap) / 2
        times = [[half * self.rng.lognormvariate(0, self.noise) for _ in range(request.count)] for _ in range(2)]
        late = self.spend(0.05 * (request.warmup + request.count), request)
        return late or self.failure(self.fault and self.fault(setting)) or Measured(times)

    def spend(self, seconds, request):
        self.now_s += min(seconds, request.limit_s or seconds)
        return self.failure("late" if seconds > (request.limit_s or seconds) else None)

    def failure(self, kind):
        if kind is None:
            return None
        self.alive = kind == "wrong"
        return Failure(kind, f"planted {kind}", "last words")

    def tried(self):
        return list(dict.fromkeys(setting for setting, _, _ in self.trials))


def tune(
    workers,
    search=SMALL_GRID,
    num_ranks=8,
    node="a",
    environment=(),
    model=(),
    force=False,
    standalone=False,
    checks=False,
    **deepep,
):
    """The hook's decision for one B200 node, or several."""
    model = {"dim": 2048, "num_experts": 64, "top_k": 6, **dict(model)}
    config = load_config({"model": model, "deepep": {"autotune": True, "search": search, **deepep}})
    transport = transport_named(workers.backend)
    workers.target = target_of(
        config, transport, transport.releases[0], Gpu("NVIDIA B200", 148), num_ranks, max(num_ranks // 8, 1)
    )

    @contextlib.contextmanager
    def open_pool(channel, assignment, group, one_node, budget, lent):
        pool = WorkerPool(channel, workers, assignment, budget)
        pool.isolated = assignment.config.deepep.isolate is not False
        yield pool

    real = time.monotonic()
    with (
        open_channel() as channel,
        mock.patch.object(groups, "open_pool", open_pool),
        mock.patch("time.monotonic", lambda: real + workers.now_s),
    ):
        surroundings = Environment(**{"gpu": "NVIDIA B200", "build": "b1", **dict(environment)})
        group = groups.TuningGroup(
            channel, workers.target, surroundings, None, torch.device("cpu"), {0: node}, [8], True
        )
        session = Session(groups.agree_on_baseline(group, config), config, force)
        if not (result := session.find()):
            return session.tune(standalone)
        return session.check(result, session.new_pairs(result, guarded=True)) if checks else result


def knobs(result):
    return result.dispatch.num_sms, result.dispatch.nvl_chunk, result.combine.nvl_chunk


def failures(result):
    return {(t.op, t.num_sms, t.nvl_chunk): t.status for t in result.trials if t.status != "ok"}


def brief(setting):
    return setting.op, setting.num_sms, setting.nvl_chunk


def at(op, num_sms, nvl_chunk, kind):
    return lambda setting: kind if brief(setting) == (op, num_sms, nvl_chunk) else None
