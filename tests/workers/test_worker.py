"""What a worker makes of an error, and its messages on the way through the store."""

import dataclasses
import json

import pytest
import torch

from epautotune.config.load import load_config
from epautotune.config.schema import target_of
from epautotune.measure.probe import Payloads
from epautotune.results.format import Traffic
from epautotune.space.settings import BufferSize
from epautotune.space.target import Gpu
from epautotune.transports.all_to_all.backend import AllToAll
from epautotune.transports.registry import PLAIN
from epautotune.workers.pool import decode, encode
from epautotune.workers.worker import Assignment, Failure, Kill, Measure, Open, Opened, Reply, Start, Worker

CONFIG = load_config({"model": {"dim": 16, "num_experts": 4, "top_k": 2}, "deepep": {"num_tokens": 4}})
TARGET = target_of(CONFIG, PLAIN, "", Gpu("cpu", 132), 1)
MEASURE = Measure(TARGET.default().dispatch, 0, 1, False, patience_s=3)


def raising(error):
    def method(*args):
        raise error

    return method


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "kind"),
    [
        (AllToAll, "dispatch", raising(RuntimeError("Failed: Assertion error")), "error"),
        (AllToAll, "dispatch", raising(RuntimeError("CUDA error: unspecified launch failure")), "trap"),
        (AllToAll, "dispatch", raising(KeyError("rows")), "bug"),
        (Payloads, "rows", lambda self, ids: torch.zeros(3) if len(ids) else None, "bug"),
        (Payloads, "_first_weight", torch.zeros(3), "bug"),  # torch raises RuntimeError, in a line of ours
    ],
)
def test_an_error_keeps_its_traceback_and_ours_are_told_apart(monkeypatch, owner, name, replacement, kind):
    worker = Worker(Assignment(TARGET, CONFIG, torch.device("cpu"), 0), None)
    worker.answer(Open(BufferSize()))
    monkeypatch.setattr(owner, name, replacement)
    failure = worker.answer(MEASURE)
    assert failure.kind == kind
    assert "Traceback" in failure.output and ".py" in failure.output


@pytest.mark.parametrize(
    "message",
    [
        MEASURE,
        Kill(),
        Open(BufferSize(1, 2, 3)),
        Reply(),
        Opened(2, {"a": 1}, Traffic(nvl_bytes=1)),
        Failure("hang", "x"),
    ],
)
def test_a_message_survives_json(message):
    assert decode(json.loads(json.dumps(encode(message)))) == message


def test_a_workload_beyond_the_devices_memory_is_refused_before_anything_is_allocated():
    workload = dataclasses.replace(TARGET.workload, num_tokens=2**20, hidden=2**24)
    worker = Worker(Assignment(dataclasses.replace(TARGET, workload=workload), CONFIG, torch.device("cpu"), 0), None)
    assert worker.answer(Start(1)).kind == "input"
