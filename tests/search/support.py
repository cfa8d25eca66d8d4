"""Made-up landscapes, and a timer with faults."""

from itertools import product

from epautotune.search.problem import OutOfTime, Problem
from epautotune.search.replay import ReplayTimer
from epautotune.search.strategies import search
from epautotune.space.settings import OPS, Setting

SMS = (8, 12, 16, 20, 24, 32, 40, 48, 56, 64, 72, 96, 112, 128)


def make_setting(op, num_sms, nvl_chunk=0, rdma_chunk=0, num_qps=0):
    return Setting.of(op, num_sms, num_qps=num_qps, nvl_chunk=nvl_chunk, rdma_chunk=rdma_chunk)


def make_problem(sms=(24,), nvl=range(2, 34, 2), rdma=(0,), qps=(0,), ops=OPS, **options):
    """The default is each op's first candidate."""
    candidates = {op: [make_setting(op, *knobs) for knobs in product(sms, nvl, rdma, qps)] for op in ops}
    return Problem(candidates, {op: settings[0] for op, settings in candidates.items()}, **options)


class Machine(ReplayTimer):
    """`fails(setting, samples)` says what fails, `burst` slows those requests fivefold, `deadline` counts requests."""

    def __init__(self, problem, time_of, seed=0, noise=0.02, fails=lambda *_: False, burst=(), deadline=None):
        super().__init__({s: time_of(s) for settings in problem.candidates.values() for s in settings}, seed, noise)
        self.fails, self.burst, self.deadline = fails, burst, deadline
        self.requests, self.failed = [], set()

    def sample(self, setting, warmup, count):
        if len(self.requests) == self.deadline:
            raise OutOfTime
        assert setting not in self.failed, f"{setting} was asked for after it failed"
        samples = sum(request[0] == setting for request in self.requests)
        self.requests.append((setting, warmup, count))
        if self.fails(setting, samples):
            self.failed.add(setting)
            return []
        slowdown = 5 if len(self.requests) in self.burst else 1
        return [time_us * slowdown for time_us in super().sample(setting, warmup, count)]


def run(problem, time_of, strategy="adaptive", **options):
    machine = Machine(problem, time_of, **options)
    return search(strategy, problem, machine), machine


def regret(problem, time_of, outcome):
    """Against the best shared SM count under the cap."""
    best = {}
    for op, settings in problem.candidates.items():
        for setting in settings:
            best[setting.num_sms, op] = min(best.get((setting.num_sms, op), float("inf")), time_of(setting))
    totals = [sum(best[num_sms, op] for op in problem.candidates) for num_sms, _ in best if problem.allows(num_sms)]
    return sum(map(time_of, outcome.pick.settings.values())) / min(totals) - 1


def grid_calls(problem):
    return (problem.warmup + problem.repeat) * sum(map(len, problem.candidates.values()))
