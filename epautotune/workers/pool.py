"""The workers of all ranks as one: the lead asks, every rank's worker answers, and the lead gets one verdict.

A rank's worker lives in a disposable child, or in the trainer's own process.
"""

import contextlib
import dataclasses
import functools
import math
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from time import sleep
from typing import IO, Any, NamedTuple

import torch
import torch.distributed as dist
from pydantic import TypeAdapter

from epautotune.cluster.channel import Channel, OutOfStep, job_store
from epautotune.cluster.placement import own_address
from epautotune.cluster.processes import Stopwatch, child_environment, describe_exit, python_running
from epautotune.errors import InputError, RunError
from epautotune.log import logger
from epautotune.results.format import Traffic
from epautotune.search.problem import OutOfTime
from epautotune.space.settings import OPS, BufferSize, Pair, Setting
from epautotune.transports.protocol import Backend
from epautotune.workers.worker import (
    Assignment,
    Close,
    Failure,
    Kill,
    Measure,
    Open,
    Rendezvous,
    Reply,
    Request,
    Start,
    Worker,
)

_POLL_S = 0.2
_OUTPUT_BYTES = 2000
_SEARCHED_BYTES = 200_000
_EXIT_S = 60  # the driver can take a while to tear down a hung context

# NCCL's watchdog would abort a child after a trap, before it could say so.
_CHILD_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
# These make the host wait for the device, so Python would be timed along with the kernels.
_BLOCKING_VARIABLES = (
    "CUDA_LAUNCH_BLOCKING",
    "NCCL_BLOCKING_WAIT",
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_NCCL_BLOCKING_WAIT",
)


class _Child(NamedTuple):
    process: "subprocess.Popen[bytes]"
    pipe: Connection
    output: IO[bytes]


class InChild:
    def __init__(self, assignment: Assignment, rendezvous: Rendezvous) -> None:
        self._assignment, self._rendezvous = assignment, rendezvous
        self._child: _Child | None = None

    def run(self, request: Request, channel: Channel) -> Reply:
        if isinstance(request, Kill):
            self.kill()
            return Reply()
        try:
            if isinstance(request, Start):
                self._spawn(request.generation)
        except OSError as error:
            return Failure("error", f"no child process could start ({error})", place=channel.alarm())
        # Other groups finish a trial, which shows whether the setting is to blame. A failed start is redone by all.
        scope = self._rendezvous.prefix if isinstance(request, Measure) else ""
        reply = self._ask(request, channel, scope)
        if isinstance(reply, Failure) and reply.kind not in ("wrong", "stopped"):
            # The peers' children are waiting for this one, and would until their deadline.
            output = f"{reply.output}{self._last_output()}".strip()
            return dataclasses.replace(reply, place=channel.alarm(scope), output=output)
        return reply

    def kill(self) -> None:
        child, self._child = self._child, None
        if child is None:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)  # its compilers too
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(_EXIT_S)
        child.pipe.close()
        child.output.close()

    def _spawn(self, generation: int) -> None:
        self.kill()
        ours, theirs = multiprocessing.Pipe()
        output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - lives as long as the child
        env = child_environment(**_CHILD_VARIABLES)
        env = {name: value for name, value in env.items() if name not in _BLOCKING_VARIABLES}
        with theirs:
            # Not multiprocessing: a fork is unsafe once CUDA has started, and a spawn runs the user's script again.
            process = subprocess.Popen(
                [*python_running("epautotune.workers.child"), str(theirs.fileno())],
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._child = _Child(process, ours, output)
        ours.send((self._assignment, self._rendezvous._replace(prefix=f"{self._rendezvous.prefix}/{generation}")))

    def _ask(self, request: Request, channel: Channel, scope: str) -> Reply:
        assert self._child is not None
        process, pipe, _ = self._child
        watch, last_sign_s = Stopwatch(), 0.0
        with contextlib.suppress(EOFError, OSError):
            pipe.send(request)
            while process.poll() is None or pipe.poll():
                spoke, waited_s = pipe.poll(_POLL_S), watch.read(_POLL_S)
                if spoke:
                    if (reply := pipe.recv()) is not None:
                        return reply
                    last_sign_s = waited_s
                elif channel.alarms(scope):
                    return Failure("stopped", "a peer failed")
                elif waited_s - last_sign_s > request.patience_s:
                    return Failure("hang", f"no progress for {request.patience_s:g} s")
                if request.limit_s is not None and waited_s > request.limit_s:
                    return Failure("late", "the budget ran out")
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_S)
        return Failure("killed", f"the child {describe_exit(process.returncode or 0)}")

    def _last_output(self) -> str:
        assert self._child is not None
        output = self._child.output
        output.seek(max(output.seek(0, os.SEEK_END) - _SEARCHED_BYTES, 0))
        text = output.read().decode(errors="replace").strip()
        earlier, tail = text[:-_OUTPUT_BYTES], text[-_OUTPUT_BYTES:]
        # What a kernel printed before it trapped says more than the backtraces after it.
        telling = [line for line in earlier.splitlines() if "DeepEP" in line or "Assertion" in line]
        return "\n".join([*telling[:3], tail])


class InProcess:
    """Nothing here can be killed or cut short, so only an error that a whole group raises is survived."""

    def __init__(self, assignment: Assignment, group: dist.ProcessGroup | None, lent: Backend | None = None) -> None:
        if assignment.device.type == "cuda":
            torch.cuda.set_device(assignment.device)
        self.worker = Worker(assignment, group, lent)
        self._ranks = dist.get_process_group_ranks(group) if group else [0]

    def run(self, request: Request, channel: Channel) -> Reply:
        if isinstance(request, Kill | Close):
            return Reply()  # the Buffer stays, for training
        reply = self.worker.answer(request)
        if not isinstance(reply, Failure) or reply.kind == "wrong":
            return reply
        scope, watch = str(self._ranks[0]), Stopwatch()
        reply = dataclasses.replace(reply, place=channel.alarm(scope))
        while reply.kind not in ("trap", "hang") and watch.read(_POLL_S) < request.patience_s:
            if channel.alarms(scope) == len(self._ranks):
                return reply
            sleep(_POLL_S)
        raise OutOfStep(
            f"tuning failed in the trainer's own process ({reply.cause}). "
            "Set [deepep] isolate = true, so that such a failure costs only a child process."
        )


@contextlib.contextmanager
def _rendezvous(channel: Channel, group: dist.ProcessGroup | None, one_node: bool) -> Iterator[Rendezvous]:
    """Serve a store on the lead. On the job's own, a child's NCCL error would tell the trainers to abort."""
    theirs = job_store()
    while isinstance(theirs, dist.PrefixStore):
        theirs = theirs.underlying_store
    job_host = theirs.host if isinstance(theirs, dist.TCPStore) else None
    offer = None
    if channel.leads:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # listens on every interface
        offer = "127.0.0.1" if one_node else own_address(job_host), server.port, uuid.uuid4().hex
    host, port, token = channel.broadcast(offer)
    first_rank = dist.get_global_rank(group, 0) if group else 0
    yield Rendezvous(str(host or job_host), port, f"epautotune/children/{token}/{first_rank}")


class Budget:
    def __init__(self, budget_s: float | None) -> None:
        self._since = time.monotonic()
        self._deadline = self._since + (budget_s or math.inf)
        self._phase = "other"
        self._seconds: dict[str, float] = defaultdict(float)
        self.reserve_s = 0.0  # kept back for the phases still to come

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def overrun_limit_s(self) -> float:
        """When to cut a trial short, so that a hang leaves most of the reserve."""
        return self.left_s - 0.75 * max(self.reserve_s, 0)

    def affords(self, cost_s: float) -> bool:
        return cost_s < self.left_s - self.reserve_s

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase inside another is not counted twice."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def seconds(self) -> dict[str, float]:
        return {name: round(seconds, 3) for name, seconds in self._seconds.items() if name != "other"}

    def _switch(self, name: str) -> str:
        now, previous = time.monotonic(), self._phase
        self._seconds[previous] += now - self._since
        self._since, self._phase = now, name
        return previous


_CLOSE_S = 10
_COMPILE_MARGIN = 1.2
_ATTEMPTS = 3  # to start the children, and to build their buffer
_NO_ECHO = ("input", "busy", "oom", "killed")  # one rank's failure makes its peers fail too, but not in these ways


class OutOfMemory(RunError):
    pass


class CutShort(OutOfTime):
    """The workers were stopped in the middle of a request."""


class Samples(NamedTuple):
    slowest_us: list[float]  # for each round, the sum over its calls of the slowest rank's time
    by_rank_us: list[list[float]]


class WorkerPool:
    """The lead calls `start`, `open`, `trial` and `stop`, and at last `dismiss`. The other ranks `follow`."""

    def __init__(self, channel: Channel, runner: InChild | InProcess, assignment: Assignment, budget: Budget) -> None:
        self._channel, self._runner, self._config, self.budget = channel, runner, assignment.config, budget
        self.isolated = not isinstance(runner, InProcess)
        self.target = assignment.target  # completed by the workers' start and their first buffer
        self.traffic: Traffic | None = None
        self.size: BufferSize | None = None  # of the open buffer
        self.free_bytes: int | None = None
        self.routed: set[int] = set()  # SM counts at which the workers hold a handle that was checked
        self.calls = 0
        self.start_s = self.open_s = 0.0  # how long the last of each took
        self.kernel_s = 0.0  # the longest that a trial took for each kernel that it had to compile
        self._built: set[Setting] = set()  # whose kernels the workers have, or find on disk
        self._running = False
        self._generation = 0
        self._warm: set[Setting] = set()

    @property
    def backend(self) -> Backend | None:
        """The buffer that tuning has left in this process, which can go on to training."""
        return self._runner.worker.backend if isinstance(self._runner, InProcess) else None

    def follow(self) -> None:
        while (request := self._channel.broadcast()) is not None:
            self._channel.gather(encode(self._runner.run(decode(request), self._channel)))

    def dismiss(self) -> None:
        self._channel.broadcast(None)

    def start(self) -> None:
        if self._running:
            return
        began = time.monotonic()
        replies = self._set_up(None)
        self.free_bytes = min((reply.free_bytes for reply in replies if reply.free_bytes is not None), default=None)
        self.target = dataclasses.replace(self.target, facts={**self.target.facts, **replies[0].facts})
        self._running, self.start_s = True, time.monotonic() - began

    def open(self, size: BufferSize) -> None:
        if size == self.size:
            return
        if self.size and self.size.rdma_bytes:  # NVSHMEM is not reliably initialised twice in one process
            if not self.isolated:
                return  # the larger buffer is the one that training gets
            self.stop(gently=True)
        self.start()
        self._forget_buffer()
        began = time.monotonic()
        opened = self._set_up(size)[0]
        self.size, self.open_s, self.traffic = size, time.monotonic() - began, opened.traffic
        self.target = dataclasses.replace(self.target, num_nodes=opened.num_nodes, facts=opened.facts)

    def kernels_for(self, settings: Iterable[Setting], anew: bool = False) -> int:
        """Count the kernels that trials of these may compile: on the present workers, or `anew` after a restart."""
        transport = self.target.transport
        built = set() if anew and transport.forgets_kernels else self._built

        def total(those: set[Setting]) -> int:
            counts = ([setting.num_sms for setting in those if setting.op == op] for op in OPS)
            return sum(
                transport.kernels(self.target, op).total(len(n), len(set(n))) for op, n in zip(OPS, counts, strict=True)
            )

        return total(built.union(settings)) - total(built) if transport.compiles else 0

    def compile_s(self, settings: Iterable[Setting], anew: bool = False) -> float:
        return _COMPILE_MARGIN * self.kernel_s * self.kernels_for(settings, anew)

    def trial(self, setting: Setting, warmup: int, count: int, overlap: bool = False) -> Samples | Failure:
        cold, deepep = setting not in self._warm, self._config.deepep
        request = Measure(setting, max(warmup, cold), count, overlap)
        patience_s = deepep.trial_timeout_s + deepep.compile_timeout_s * (cold and self.target.transport.compiles)
        if self.compile_s([setting]) > self.budget.overrun_limit_s:
            raise OutOfTime
        kernels, began = self.kernels_for([setting]), time.monotonic()
        self.calls += (request.warmup + count) * (1 if self.target.workload.mode == "inference" else 2)
        replies = self._ask_within(request, patience_s, self.budget.overrun_limit_s)
        if isinstance(replies, Failure):
            self.routed.discard(setting.num_sms)
            return replies
        if kernels:
            self.kernel_s = max(self.kernel_s, (time.monotonic() - began) / kernels)
        self._built.add(setting)
        self._warm.add(setting)
        self.routed.add(setting.num_sms)
        by_rank = [reply.times_us for reply in replies]
        slowest = [[max(times) for times in zip(*call, strict=True)] for call in zip(*by_rank, strict=True)]
        return Samples(_sum_calls(slowest), [_sum_calls(calls) for calls in by_rank])

    def check(self, pair: Pair) -> tuple[Setting, Failure] | None:
        """Run one untimed round of a layer's calls, and return the first setting that fails, with its failure."""
        outcomes = ((setting, self.trial(setting, 1, 0)) for setting in pair)
        return next(((setting, outcome) for setting, outcome in outcomes if isinstance(outcome, Failure)), None)

    def stop(self, gently: bool = False) -> None:
        if gently and self.size is not None:
            self._ask(Close(patience_s=_CLOSE_S, limit_s=min(_CLOSE_S, max(self.budget.left_s, 0))))
        self._ask(Kill())
        self._running = False
        self._forget_buffer()

    def _forget_buffer(self) -> None:
        self.size = None
        self.routed.clear()
        self._warm.clear()
        if self.target.transport.forgets_kernels:
            self._built.clear()

    def _set_up(self, size: BufferSize | None) -> list[Any]:
        """Start the workers, or build their buffer of `size`. Children that fail at it are replaced, and try again."""
        problem = "the workers could not start" if size is None else "DeepEP's buffer could not be built"
        for attempt in range(1, _ATTEMPTS + 1):
            if size is None:
                self._generation += 1
            else:
                self.start()
            request = Start(self._generation) if size is None else Open(size)
            replies = self._ask_within(request, self._config.deepep.startup_timeout_s, self.budget.left_s)
            if not isinstance(replies, Failure):
                return replies
            self.stop()
            if attempt == _ATTEMPTS or not self.isolated or replies.kind in ("oom", "busy"):
                break
            logger.warning("%s, so new ones try again: %s", problem, replies.cause)
        assert isinstance(replies, Failure)
        if replies.kind == "busy":
            raise RunError(
                f"a child process cannot have the GPU, as in exclusive-process mode ({replies.cause}). Tune before "
                f"training, on the same nodes, with `epautotune tune {self._config.origin} -o tuned.json`: that fills "
                "the cache, and [deepep] result can name the file"
            )
        raise (OutOfMemory if replies.kind == "oom" else RunError)(f"{problem}: {replies}")

    def _ask_within(self, request: Request, patience_s: float, left_s: float) -> list[Any] | Failure:
        if left_s <= 0:
            raise OutOfTime
        limit_s = None if math.isinf(left_s) else left_s
        replies = self._ask(dataclasses.replace(request, patience_s=patience_s, limit_s=limit_s))
        if isinstance(replies, Failure) and replies.kind in ("late", "input"):
            self.stop()
            if replies.kind == "input":
                raise InputError(replies.cause)
            if isinstance(request, Measure):
                logger.warning("%s was still running after %.0f s, when the budget ran out", request.setting, left_s)
            raise CutShort
        return replies

    def _ask(self, request: Request) -> list[Any] | Failure:
        """Return every member's reply, or the failure behind them."""
        self._channel.broadcast(encode(request))
        replies = list(map(decode, self._channel.gather(encode(self._runner.run(request, self._channel)))))
        return _root_failure(replies, self._channel.members, self.target.workload.num_ranks) or replies


_TYPES: list[Any] = [Reply, *Request.__subclasses__(), *Reply.__subclasses__()]


@functools.cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(next(kind for kind in _TYPES if kind.__name__ == name))


def encode(message: Request | Reply) -> list[Any]:
    """Turn a message into JSON values. No pickle: any host that reaches the job's store can write to it."""
    name = type(message).__name__
    return [name, _adapter(name).dump_python(message, mode="json")]


def decode(encoded: list[Any]) -> Any:
    return _adapter(encoded[0]).validate_python(encoded[1])


def _root_failure(replies: Sequence[Reply], ranks: Sequence[int], group_size: int) -> Failure | None:
    failed = [(reply, rank) for reply, rank in zip(replies, ranks, strict=True) if isinstance(reply, Failure)]
    if not failed:
        return None
    failure, rank = min(failed, key=lambda item: (item[0].kind not in _NO_ECHO, item[0].place or math.inf))
    groups = (replies[first : first + group_size] for first in range(0, len(replies), group_size))
    passed = any(not any(isinstance(reply, Failure) for reply in group) for group in groups)
    failure = dataclasses.replace(failure, passed_elsewhere=passed)
    # These strike every rank alike, so the first to notice is no culprit.
    if not passed and failure.kind in ("hang", "late", "input"):
        return failure
    return dataclasses.replace(failure, cause=f"on rank {rank}, {failure.cause}")


def _sum_calls(calls: list[list[float]]) -> list[float]:
    return [round(sum(times), 3) for times in zip(*calls, strict=True)]


@contextlib.contextmanager
def open_pool(
    channel: Channel,
    assignment: Assignment,
    group: dist.ProcessGroup | None,
    one_node: bool,
    budget: Budget,
    lent: Backend | None = None,
) -> Iterator[WorkerPool]:
    """Make a pool of the channel's members. Collective over them. No child outlives the block."""
    config, target = assignment.config, assignment.target
    torch.cuda.empty_cache()  # or the trainer's idle blocks count as used
    if config.deepep.isolate is False or (config.deepep.isolate is None and target.transport.plain):
        # DeepEP holds the GIL while it waits or compiles, which stops the heartbeat.
        channel.silence_s += config.deepep.startup_timeout_s
        yield WorkerPool(channel, InProcess(assignment, group, lent), assignment, budget)
        return
    with _rendezvous(channel, group, one_node) as rendezvous:
        runner = InChild(assignment, rendezvous)
        try:
            yield WorkerPool(channel, runner, assignment, budget)
        finally:
            runner.kill()
