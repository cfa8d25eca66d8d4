"""Runs in each Python process of a launch: finds the job's steps, and writes their times into the launch's folder.

A step has ended when an optimizer steps for the second time, so a chain of optimizers counts once. A CUDA graph in
which an optimizer was captured stands for it. Nothing heavy is imported before the job imports torch.
"""

import atexit
import contextlib
import os
import sys
import time
from collections import deque
from types import ModuleType
from typing import Any

from epautotune.transports.installed import Function, ImportWatcher, wrapped

STEPS_FILE = "steps"  # a line for each step: its seconds, or anything else if the steps so far do not count
RANKS_FILE = "ranks"  # the job's size. The process that creates it is the one that times
_MOST_AHEAD = 4  # steps. A host that only replays graphs could queue hundreds before it reads a time


class Clock(ImportWatcher):
    """A finder that hooks into torch, and into `epautotune.step`, once they are imported."""

    def __init__(self, folder: str) -> None:
        self._folder, self._wrappers = folder, contextlib.ExitStack()
        self.awaited: dict[str, Function] = {"torch": self._hook_torch, "epautotune.hook": self._hook_step}
        self._seen: set[int] = set()  # the optimizers and graphs that have run in this step
        self._source = ""  # the kind of thing that ends steps
        self._stepping = self._has_optimizer = False
        self._eager = False  # an optimizer runs in Python, so a graph is only a part of a step
        self._parts: set[int] = set()  # graphs that were captured without an optimizer
        self._captured = 0  # the latest graph
        self._times: bool | None = None  # whether this process is the one that times
        self._moments = deque[Any]()

    def execute(self, run: Function, module: ModuleType) -> None:
        run(module)
        if hook := self.awaited.pop(module.__name__, None):
            hook(module)

    def _after(self, owner: Any, name: str, then: Function) -> None:
        def around(function: Function, *args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            then(*args[:1])
            return result

        if hasattr(owner, name):
            self._wrappers.enter_context(wrapped(owner, name, around))

    def _hook_step(self, hook: Any) -> None:
        self._after(hook, "step", lambda: self._ran("step()", 0))

    def _hook_torch(self, torch: Any) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        self._torch = torch
        register_optimizer_step_pre_hook(torch._disable_dynamo(lambda *_: setattr(self, "_stepping", True)))
        register_optimizer_step_post_hook(torch._disable_dynamo(lambda optimizer, *_: self._stepped(optimizer)))
        self._after(torch.optim.Optimizer, "__init__", self._built)
        self._after(torch.cuda.CUDAGraph, "capture_begin", self._capturing)
        self._after(torch.cuda.CUDAGraph, "replay", self._replayed)

    def _built(self, optimizer: object) -> None:
        self._eager, self._has_optimizer = self._eager or not self._has_optimizer, True

    def _capturing(self, graph: object) -> None:
        self._captured = id(graph)
        self._parts.add(id(graph))

    def _stepped(self, optimizer: object) -> None:
        innermost, self._stepping = self._stepping, False  # a subclass's hooks fire again around its parent's
        self._eager = not (self._torch.cuda.is_initialized() and self._torch.cuda.is_current_stream_capturing())
        if not self._eager:
            self._parts.discard(self._captured)
        elif innermost:
            self._ran("optimizer", id(optimizer))

    def _replayed(self, graph: object) -> None:
        if not self._has_optimizer or not (self._eager or id(graph) in self._parts):
            self._ran("graph", id(graph))

    def _ran(self, source: str, what: int) -> None:
        if self._source != source:
            if self._source == "step()":  # the job says itself where its steps end
                return
            self._source, self._seen = source, set()
            self._restart()
        if what in self._seen:
            self._seen.clear()
            self._end_step()
        self._seen.add(what)

    def _end_step(self) -> None:
        from epautotune.live.steps import Moment

        if self._times is None:
            self._times = self._claim()
        if _switch_is_choosing():  # any rank says so, as the one that times may have no experts
            self._moments.clear()
            self._write("choosing")
        elif self._times:
            self._moments.append(Moment(self._torch.device("cuda" if self._torch.cuda.is_initialized() else "cpu")))
            while len(self._moments) > _MOST_AHEAD and not self._moments[1].has_passed():
                time.sleep(0.001)
            self._read()

    def _claim(self) -> bool:
        dist = self._torch.distributed
        with contextlib.suppress(OSError), open(os.path.join(self._folder, RANKS_FILE), "x") as file:
            file.write(str(dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1))
            atexit.register(self._read)
            return True
        return False

    def _restart(self) -> None:
        if self._times:
            self._moments.clear()
            self._write(self._source)

    def _read(self) -> None:
        while len(self._moments) > 1 and self._moments[1].has_passed():
            earlier = self._moments.popleft()
            self._write(repr(self._moments[0].since_s(earlier)))

    def _write(self, line: str) -> None:
        # Opened each time, so that a network file system shows the line to the other nodes.
        with contextlib.suppress(OSError), open(os.path.join(self._folder, STEPS_FILE), "a") as file:
            file.write(f"{line}\n")


def _switch_is_choosing() -> bool:
    if "epautotune.state" not in sys.modules:
        return False
    from epautotune.hook import metrics

    return metrics().get("epautotune/step_choice") == "comparing"


def start(folder: str) -> None:
    sys.meta_path.insert(0, clock := Clock(folder))
    if "torch" in sys.modules:
        clock.awaited.pop("torch")(sys.modules["torch"])
