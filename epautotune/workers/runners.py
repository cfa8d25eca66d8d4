"""The two places where a rank's worker can live: a disposable child, or the trainer's own process."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection
from typing import IO, NamedTuple, Protocol

import torch
import torch.distributed as dist

from epautotune.cluster.channel import Channel, OutOfStep
from epautotune.cluster.processes import Stopwatch, child_environment, describe_exit, python_running
from epautotune.transports.protocol import Backend
from epautotune.workers.messages import Close, Failure, Kill, Measure, Reply, Request, Start
from epautotune.workers.rendezvous import Rendezvous
from epautotune.workers.worker import Assignment, Worker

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


class Runner(Protocol):
    def run(self, request: Request, channel: Channel) -> Reply:
        """Answer one request."""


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
            time.sleep(_POLL_S)
        raise OutOfStep(
            f"tuning failed in the trainer's own process ({reply.cause}). "
            "Set [deepep] isolate = true, so that such a failure costs only a child process."
        )
