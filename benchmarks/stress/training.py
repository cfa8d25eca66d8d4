"""One seeded training job under the guard, on real ranks. Only the steps' clock is made up, from the SMs that ran."""

import contextlib
import json
import logging
import os
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import epautotune
from benchmarks.stress.run import DISAGREEMENT, ERROR, HANG
from epautotune.live import steps
from epautotune.search.replay import WORSE
from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue
from tests.support.deep_ep_env import CallLog
from tests.support.ranks import Ranks

NEVER = (
    WRONG := "jobs with a wrong sum, or a call that DeepEP forbids",
    LEFT_SLOWER := "jobs that ended slower than on their own settings",
    KEPT_DYING := "jobs whose third start died too",
)
STEPS, CHANGE_AT, LAST = 110, 40, 10
OWN_SMS = 16
_AXES = {
    "1": {"dispatch_nvl_chunk": [24], "combine_nvl_chunk": [10]},
    "2.5": {"num_qps": [0]},
    "hybrid": {"dispatch_chunk": [64], "combine_chunk": [64]},
}
# A step's calls: `t` trains a micro-batch, `n` is a pass with no backward pass, and `o` the optimizer's step.
_LOOPS: dict[str, Callable[[int, random.Random], str]] = {
    "plain": lambda step, rng: "to",
    "accumulation": lambda step, rng: "t" * rng.randint(1, 3) + "o",
    "frozen": lambda step, rng: "no",
    "teacher": lambda step, rng: "nto",
    "skipped updates": lambda step, rng: "t" + "o" * (rng.random() > 0.05),
    "evaluations": lambda step, rng: "n" * 25 * (step % 40 == 9) + "to",
    "rollouts": lambda step, rng: "n" * rng.randint(1, 4) + "to",
    "two optimizers": lambda step, rng: "too",
    "no step ends": lambda step, rng: "t",
    "step ends cease": lambda step, rng: "t" + "o" * (step < CHANGE_AT),
}
_EVENTS = ("nothing", "nothing", "a change of workload", "a restart on another workload", "a setting that traps")


class Plot(NamedTuple):
    seed: int
    route: str
    release: str
    loop: str
    costs: list[dict[int, float]]  # before and after `CHANGE_AT`: of fewer SMs (-1), the job's own (0) and more (1)
    steps: int = STEPS

    def cost(self, step: int, num_sms: int) -> float:
        return self.costs[step >= CHANGE_AT][(num_sms > OWN_SMS) - (num_sms < OWN_SMS)]


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, framework: Any) -> torch.Tensor:
        ctx.framework = framework.forward()
        return weight.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.framework.backward()
        return grad, None


def _layer_pass(weight: torch.Tensor) -> torch.Tensor:
    x, chosen, weights, expected = glue.routing(256)
    rows, _, _, handle = epautotune.dispatch(x * weight.bfloat16(), chosen, weights)
    summed = epautotune.combine(rows, handle)
    assert torch.equal(summed, expected)
    return summed


def _model(plot: Plot, cache: str) -> Callable[[torch.Tensor], torch.Tensor]:
    search = {"strategy": "grid", "num_sms": [8, OWN_SMS, 32], **_AXES[plot.release]}
    deepep = {"cache_dir": cache, "name": str(plot.seed), "autotune_warmup": 0, "autotune_repeat": 2, "search": search}
    if plot.route == "setup":
        backend = {"1": "deepep-v1", "2.5": "deepep-v2", "hybrid": "hybrid-ep"}[plot.release]
        deepep |= {"autotune": True, "backend": backend, "num_tokens": 8, "num_sms": OWN_SMS, "isolate": False}
        epautotune.setup({"model": {"dim": 256, "num_experts": 4, "top_k": 2}, "deepep": deepep}, dist.group.WORLD)
        return _layer_pass
    epautotune.enable({"deepep": deepep})
    import deep_ep

    if plot.release == "1":
        framework = glue.V1(deep_ep.Config(OWN_SMS, 24, 256, 6, 128))
    else:
        framework = glue.V2(OWN_SMS) if plot.release == "2.5" else glue.Hybrid()
    return lambda weight: _Pass.apply(weight, framework)


def _train(plot: Plot, cache: str, calls: IO[str], clock: SimpleNamespace) -> list[list[int]]:
    forward, weight, rng = _model(plot, cache), torch.ones(1, requires_grad=True), random.Random(plot.seed)
    optimizer, ran = torch.optim.SGD([weight], 0.0), []
    for step in range(plot.steps):
        ran.append([])
        for call in _LOOPS[plot.loop](step, rng):
            if call == "o":
                optimizer.step()
                continue
            with torch.set_grad_enabled(call == "t"):
                loss = forward(weight).sum()
            if call == "t":
                loss.backward()
            ran[-1].append([one for one in map(json.loads, calls) if one["event"] == "dispatch"][-1]["num_sms"])
            clock.now_s += plot.cost(step, ran[-1][-1]) * (3 if call == "t" else 1) * rng.lognormvariate(0, 0.01)
    return ran


def start(plot: Plot, cache: str, env: dict[str, str]) -> list[list[int]] | None:
    """On each rank: return the SMs of each step's passes, or None if the job trapped."""
    log, clock = Path(env["DEEP_EP_STANDIN_LOG"], f"{os.getpid()}.jsonl"), SimpleNamespace(now_s=0.0)
    log.touch()
    clock.perf_counter = lambda: clock.now_s
    logging.disable()
    with fresh_deep_ep(plot.release, env), mock.patch.object(steps, "time", clock), log.open() as calls:
        try:
            return _train(plot, cache, calls, clock)
        except RuntimeError as error:
            if "CUDA error" not in str(error):
                raise
            return None
        finally:
            dist.barrier()
            with contextlib.suppress(RuntimeError):  # a buffer that has trapped cannot be closed
                epautotune.shutdown()
            dist.barrier()


def play(seed: int, ranks: Ranks, folder: Path, cache: Path, hang_s: float) -> Counter[str]:
    """Draw a job and an event, run them, and count what happened. Runs share their tunes through `cache`."""
    rng, events = random.Random(seed), Counter[str]()
    costs = [{-1: rng.uniform(0.7, 1.4), 0: 1.0, 1: rng.uniform(0.7, 1.4)} for _ in range(2)]
    plot = Plot(seed, rng.choice(["setup", "enable"]), rng.choice(list(_AXES)), rng.choice(list(_LOOPS)), costs[:1] * 2)
    event, faults = rng.choice(_EVENTS), []
    events.update([f"job: {plot.loop}", f"job: {plot.route} on {plot.release}", f"job meets {event}"])
    starts = [plot]
    if event == "a change of workload":
        costs[1] |= {min(costs[0], key=costs[0].__getitem__): rng.uniform(1.05, 1.4), 0: 1.0}
        starts = [plot._replace(costs=costs)]
    elif event == "a restart on another workload":
        starts.append(plot._replace(costs=costs[1:] * 2))
    elif event == "a setting that traps":
        faults = [{"when": {"event": "combine", "num_sms": {"min": OWN_SMS + 1}}, "kind": "trap", "after": 30}]
        starts = [plot._replace(costs=[costs[0] | {1: 0.65}] * 2)] * 3
        ranks.run(start, plot._replace(steps=1), str(cache), CallLog(folder).env)  # so that no tune meets the trap
    for number, one in enumerate(starts):
        log = CallLog(folder, faults=faults)
        try:
            ran, other = ranks.run(start, one, str(cache), log.env, timeout_s=hang_s)
        except AssertionError as error:
            (folder / "error.txt").write_text(text := str(error))
            return events + Counter([HANG if text.endswith(" hang") else WRONG if "torch.equal" in text else ERROR])
        events.update({DISAGREEMENT: ran != other, WRONG: bool(log.events("violation"))})
        if ran is None:
            events["starts that died on the planted trap" if number < 2 else KEPT_DYING] += 1
            continue
        last = [one.cost(STEPS, num_sms) for step in ran[-LAST:] for num_sms in step]
        events[LEFT_SLOWER] += sum(last) / len(last) > 1 + WORSE
        events[f"job ended {'faster than' if min(last) < 1 else 'on'} its own settings"] += 1
    return events
