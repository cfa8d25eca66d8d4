"""One call into the double: what it logs, what it refuses, and the faults that strike it."""

import json
import math
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch

from . import _scenario
from ._machine import HAS_V2, option
from ._rules import ABORT, EXC, HANG, first_broken

_RAISED = {
    "raise": (RuntimeError, "DeepEP error: planted fault"),
    "oom": (torch.OutOfMemoryError, "CUDA out of memory (planted fault)"),
    "busy": (RuntimeError, "CUDA error: CUDA-capable device(s) is/are busy or unavailable"),
}


def _abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


class Call:
    lost_context = None  # after a trap, the error that every buffer call of this process raises
    _last_row = {}  # noqa: RUF012 (op -> the bytes of its latest first output row)

    def __init__(self, op, group=None, patience_s=math.inf, **fields):
        if group is not None and Call.lost_context:
            raise RuntimeError(Call.lost_context)
        rank, size = (None, None) if group is None else (group.rank(), group.size())
        self.op, self.patience_s = op, min(patience_s, float(option("HANG_S", 100)))
        self.fields = {"pid": os.getpid(), "ppid": os.getppid(), "rank": rank, "group_size": size, **fields}
        self._faults, self._tail_s = [], 0

    def log(self, event, **more):
        record = {"event": event, **self.fields, **more, "time": time.time()}
        if folder := option("LOG"):
            os.makedirs(folder, exist_ok=True)
            with Path(folder, f"{os.getpid()}.jsonl").open("a") as file:
                file.write(json.dumps(record, default=int) + "\n")
        return record

    def trap(self, why, spin_s=0):
        time.sleep(max(spin_s, 0))
        Call.lost_context = f"CUDA error: unspecified launch failure (test double: {why})"
        raise RuntimeError(Call.lost_context) from None

    def need(self, holds, rule, kind=EXC, error=None):
        """`error` is for the rules that Python or pybind enforces, and not a C++ assertion."""
        if holds:
            return
        self.log("violation", op=self.op, kind=kind, rule=rule)
        if kind == ABORT:
            print(f"Assertion `{rule}' failed.", file=sys.stderr, flush=True)
            _abort()
        if kind != EXC:
            self.trap(rule, self.patience_s if kind == HANG else 0)
        if error:
            raise error(rule)
        raise RuntimeError(f"Assertion exception (double:1): {rule}" if HAS_V2 else f"Failed: Assertion error '{rule}'")

    def obey(self, rules):
        if broken := first_broken(rules):
            self.need(False, broken[1], broken[0])

    def need_ints(self, **values):
        for name, value in values.items():
            self.need(hasattr(value, "__index__"), f"{name} is an int", error=TypeError)

    def need_tensor(self, name, tensor, dtype, *sizes):
        """A size of -1, or a dtype of None, accepts any."""
        self.need(isinstance(tensor, torch.Tensor), f"{name} is a tensor", error=TypeError)
        shaped = tensor.dim() == len(sizes) and all(size in (-1, tensor.size(i)) for i, size in enumerate(sizes))
        self.need(shaped and tensor.is_contiguous(), f"{name} is contiguous and of shape {sizes}")
        self.need(dtype in (None, tensor.dtype), f"{name} is {dtype}")

    def need_unfilled_memory(self):
        fills = torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory
        self.need(not (HAS_V2 and fills), "torch does not fill uninitialized memory", error=AssertionError)

    def unpack(self, payload):
        x, scales = payload if isinstance(payload, tuple) else (payload, None)
        self.need_tensor("x", x, None, -1, -1)
        if scales is not None:
            self.need(x.element_size() == 1, "scales go with 1-byte rows")
            fits = scales.dim() == 2 and len(scales) == len(x) and scales.dtype in (torch.float32, torch.int32)
            self.need(fits, "scales are float32 or int32, a row for each token")
        self.fields.update(fp8=scales is not None, tokens=len(x), hidden=x.size(1))
        return x, scales

    def unmodelled(self, **used):
        for name in filter(used.get, used):
            self.need(False, f"the test double does not model {name}", error=NotImplementedError)

    def accept(self):
        record = self.log(self.op)
        self._tail_s = _scenario.delay_s(record, "tail_ms")
        if delay_s := _scenario.delay_s(record, "ms"):
            time.sleep(delay_s)
        for kind in _scenario.faults_for(record):
            self.log("fault", op=self.op, kind=kind)
            self._faults.append(kind)
            if kind in _RAISED:
                error, message = _RAISED[kind]
                raise error(message)
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if kind == ABORT:
                _abort()
            if kind in ("trap", "hang"):
                self.trap(f"planted {kind}", self.patience_s if kind == "hang" else 0)
            if kind == "late_trap":
                Call.lost_context = "CUDA error: unspecified launch failure (test double: planted late_trap)"

    def deliver(self, rows):
        if self._tail_s:
            time.sleep(self._tail_s)
        if not len(rows):
            return
        if "corrupt" in self._faults:
            first = rows[0].float()
            rows[0] = torch.where(first < 0, 1 - first, -1 - first).to(rows.dtype)  # differs even after FP8 rounding
        raw = rows[0].view(torch.uint8)
        if "stale" in self._faults:
            old = Call._last_row.get(self.op, torch.full_like(raw, 255))[: len(raw)]
            raw[: len(old)] = old
        Call._last_row[self.op] = raw.clone()
