"""A job that runs without the switch runs with it, and to the same weights."""

import contextlib
import functools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import epautotune
from epautotune.tuning.session import Session
from tests.double.fresh import fresh_deep_ep
from tests.frameworks import glue
from tests.frameworks.test_watch import SEARCH, in_trainer, switched_on
from tests.frameworks.test_watch_training import layer
from tests.support import command
from tests.support.deep_ep_env import CallLog, double_env
from tests.support.ranks import free_port
from tests.tuning import planted

STEPPED = {key: value for key, value in SEARCH.items() if key != "objective"}
SMALL = {"num_sms": [20], "dispatch_nvl_chunk": [8], "combine_nvl_chunk": [8]}
QUICK = {"autotune_warmup": 1, "autotune_repeat": 3}
FEATURES = (
    *("wrapped first", "wrapped later", "compiled", "recomputed", "two optimizers"),
    *("recovery", "dummy warm-up", "evaluation", "signal"),
)


def wrap(*names):
    import deep_ep

    def passing_on(method):
        return lambda self, *args, **kwargs: method(self, *args, **kwargs)

    for name in names:
        setattr(deep_ep.Buffer, name, passing_on(getattr(deep_ep.Buffer, name)))


@contextlib.contextmanager
def alarm_handler():
    """Raises what our own waits for a store or a pipe raise."""

    def handler(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR2, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR2, before)


def train(features, config):
    """Return the weights, and how often the script heard of a signal. `config` is None with the switch off."""
    import deep_ep

    for name in ("dispatch", "combine", "get_dispatch_layout"):  # the real ones end in an extension
        setattr(deep_ep.Buffer, name, torch.compiler.disable(getattr(deep_ep.Buffer, name)))
    if "wrapped first" in features:
        wrap("__init__", "dispatch")
    if config:
        epautotune.enable(config)
    if "wrapped later" in features:
        wrap("dispatch", "combine")
    torch.manual_seed(dist.get_rank())
    weight, head = (torch.randn(256, 256) / 16).requires_grad_(), torch.ones(256, requires_grad=True)
    main, second = torch.optim.SGD([weight], lr=0.1), torch.optim.SGD([head], lr=0.1)
    buffer, group, heard = glue.V1().get_buffer(), None, []
    model = torch.compile(layer, backend="eager") if "compiled" in features else layer
    model = functools.partial(checkpoint, model, use_reentrant=True) if "recomputed" in features else model

    def forward(seed):
        torch.manual_seed(2 * seed + dist.get_rank())
        try:
            return (model(buffer, weight, torch.randn(8, 256, requires_grad=True)) * head.clone()).square().mean()
        except TimeoutError:
            heard.append(seed)
            return forward(seed)

    with torch.no_grad():
        for _ in range(2 * ("dummy warm-up" in features)):
            layer(buffer, weight, torch.zeros(2, 256))
    for step in range(8):
        if step == 4 and "recovery" in features:
            forward(99)  # a pass that is given up
            buffer = glue.V1(group=(group := dist.new_group())).get_buffer()
        with torch.no_grad():
            for seed in range(3 * (step == 3 and "evaluation" in features)):
                forward(seed)
        live = [forward(2 * step)]
        for micro in range(2):
            live += [forward(2 * step + 1)] if micro == 0 else []
            live.pop(0).backward()
            if "two optimizers" in features:
                second.step()
        main.step()
        main.zero_grad()
    dist.barrier()
    epautotune.shutdown()
    if group:
        dist.destroy_process_group(group)
    return weight.detach().numpy().tobytes() + head.detach().numpy().tobytes(), len(heard)


def off_and_on(features, cache, env):
    handler, logger, signals = logging.Handler(), logging.getLogger("epautotune"), ["signal"]

    def emit(record):  # on the lead, in the middle of its start
        if "own setting is" in record.msg and signals and signals.pop() in features:
            signal.raise_signal(signal.SIGUSR2)

    handler.emit, outcomes = emit, []
    with alarm_handler(), mock.patch.object(logger, "handlers", [handler]):
        for config in (None, {"deepep": {"cache_dir": str(cache), "search": STEPPED, **QUICK}}):
            with fresh_deep_ep("1", env if config else {}):
                outcomes.append(train(features, config))
                torch.compiler.reset()
    return outcomes


@pytest.mark.slow
@settings(max_examples=7, phases=[Phase.explicit, Phase.generate], suppress_health_check=list(HealthCheck))
@example(features=set(FEATURES) - {"signal"})
@given(features=st.sets(st.sampled_from(FEATURES), min_size=2))
def test_any_mix_of_features_trains_to_the_same_weights(ranks, tmp_path, features):
    tuned = (tmp_path / "cache" / "entries").exists()
    log = CallLog(tmp_path) if tuned else planted.slow_elsewhere(tmp_path)
    answers = ranks(2).run(off_and_on, features, tmp_path / "cache", log.env, timeout_s=200)
    assert [off[0] == on[0] for off, on in answers] == [True, True]
    assert [on[1] for _, on in answers] == ["signal" in features, 0]
    assert not log.events("violation")
    if "signal" not in features:  # or the switch had no chance to do harm
        assert {call["num_sms"] for call in in_trainer(log, "dispatch", cached=False)[-8:]} >= {20, 32}


def preempted(number, cache, log):
    """Return how many workers had run, and those left, when the script hears of a signal that came as they hung."""

    def send():
        while not log.events("fault"):
            time.sleep(0.05)
        os.kill(os.getpid(), number)

    def scene():
        framework = glue.V1()
        if dist.get_rank() == 0:
            threading.Thread(target=send, daemon=True).start()
            with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else TimeoutError):
                framework.step()
            workers = {event["pid"] for event in log.events(ppid=os.getpid())}
            found.extend([len(workers), [pid for pid in workers if os.path.exists(f"/proc/{pid}")]])
        framework.step()

    found = []
    with alarm_handler():
        switched_on(scene, cache, log.env, trial_timeout_s=1000, **QUICK)
    return found


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGINT])
def test_a_signal_reaches_the_script_with_the_workers_gone_and_the_job_can_go_on(ranks, tmp_path, number):
    log = CallLog(tmp_path, faults=[{"when": {"event": "dispatch", "num_sms": 32}, "kind": "hang"}])
    assert ranks(2).run(preempted, number, tmp_path, log)[0] == [1, []]
    assert not log.events("violation")


def warmed_up():
    buffer, weight = glue.V1().get_buffer(), torch.eye(256)
    for x in [torch.zeros(64, 256)] * 5 + [torch.randn(8, 256)] * 12:
        layer(buffer, weight, x)


def test_a_dummy_warm_up_is_not_tuned_for(ranks, tmp_path):
    log = CallLog(tmp_path)
    (said, _), _ = ranks(2).run(switched_on, warmed_up, tmp_path, log.env, search=SEARCH | {"budget_s": 0.01})
    assert (said.count("2 ranks x"), "2 ranks x 8 tokens" in said) == (1, True)


def outgrowing_its_tune():
    buffer, weight = glue.V1().get_buffer(), torch.eye(256, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.0)
    for step in range(30):
        with mock.patch.object(Session, "tune", side_effect=MemoryError) if step else contextlib.nullcontext():
            layer(buffer, weight, torch.randn(64 if step else 8, 256)).sum().backward()
        optimizer.step()


def test_a_job_whose_second_tune_fails_trains_on_with_its_own_settings(ranks, tmp_path):
    log = CallLog(tmp_path)
    (said, _), _ = ranks(2).run(switched_on, outgrowing_its_tune, tmp_path, log.env, search=STEPPED, **QUICK)
    assert "keeps its own settings" in said and "A step is" in said
    assert {call["num_sms"] for call in in_trainer(log, "dispatch")[-20:]} == {20}


def some_steps(experts_on):
    group = dist.new_group([2, 3])
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for _ in range(5):
        if dist.get_rank() in experts_on:
            glue.V1(group=group).step()
        dist.barrier()
        optimizer.step()
    if dist.get_rank() >= 2:
        dist.destroy_process_group(group)


@pytest.mark.parametrize(("experts_on", "lines"), [((), [1, 0, 0, 0]), ((2, 3), [0] * 4)])
def test_a_job_that_trains_without_deep_ep_is_told_but_not_a_dense_stage(ranks, tmp_path, experts_on, lines):
    answers = ranks(4).run(
        switched_on, functools.partial(some_steps, experts_on), tmp_path, {}, autotune=False, num_sms=20
    )
    assert [said.count("no call of DeepEP") for said, _ in answers] == lines


SHADOWED = "statistics", "fractions", "secrets", "tomllib", "pydantic", "yaml", "rich", "tomli_w", "annotated_types"
TRAINER = """
import gc, importlib, sys, time
from datetime import timedelta
import torch.distributed as dist
from tests.frameworks import glue
import statistics
import torch._dynamo  # as frameworks do. Imported later, it would keep the first group for good

for start in range(2):  # on one port, as a job that recovers in its own process does
    dist.init_process_group("gloo", timeout=timedelta(seconds=200))
    store = dist.distributed_c10d._get_default_store()
    assert store.add(f"starts/{dist.get_rank()}", 1) == 1, "the earlier store is still served"
    glue.V1().step().step()
    dist.barrier()
    del store
    dist.destroy_process_group()
    gc.collect()
    time.sleep(2)  # for rank 0 to stop serving
assert all(importlib.import_module(name).MINE for name in sys.argv[1:]) and statistics is sys.modules["statistics"]
print("trained")
"""


@pytest.mark.slow
def test_the_users_files_shadow_nothing_and_its_store_goes_with_its_group(tmp_path):
    for name in SHADOWED:
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "switch.json").write_text(json.dumps({"deepep": {"search": SMALL, "on_failure": "raise", **QUICK}}))
    env = os.environ | double_env() | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = [sys.executable, "-m", "epautotune", "run", "--config", "switch.json", "train.py", *SHADOWED]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(words, env=env | {"RANK": r}, cwd=tmp_path, **pipes) for r in "01"]
    try:
        first, second = map(command.finish, ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert (first.stdout, second.stdout, "source=" in first.stderr) == ("trained\n", "trained\n", True)
