"""One launch: starting it, reading its steps, telling that it hangs, and naming why it failed."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from epautotune.cluster.processes import Stopwatch, describe_exit
from epautotune.compare import keeper
from epautotune.compare.clock import RANKS_FILE, STEPS_FILE
from epautotune.compare.race import LEAST_STEPS, WARMUP_STEPS, Steps, good_steps, is_slower
from epautotune.compare.record import Launch, Launches, Status

VARIABLE = "EPAUTOTUNE_COMPARE"  # the launch's folder
_LAUNCHER = "EPAUTOTUNE_LAUNCHER"  # words to put before the command, which compare.sbatch sets
_SITE = Path(__file__).parents[1] / "frameworks" / "site"
_POLL_S, _LOOK_S = 0.05, 2.0
_FIRST_WAIT_S = 90  # stands for the longest wait for a step, until one is known
_BUSY = 8  # times the patience, for a launch that computes or prints, as one that compiles does
_OUT_OF_MEMORY = re.compile(r"^.*(out of memory|MemoryError|oom[-_]kill|_ALLOC_FAILED).*", re.IGNORECASE)
_ERROR = re.compile(r"\b\w*(Error|Exception): .*|^.*\berror: .*")
_NO_STEPS = (
    "If the job does train, see that its Python has epautotune, that it keeps PYTHONPATH and can write to the log's "
    "folder, and that it steps a torch optimizer or calls epautotune.step()"
)


class _Watch:
    """Tells a hang from a slow start. `waits_s` are the longest that earlier launches have waited for a step."""

    def __init__(self, folder: Path, waits_s: list[float], timeout_s: int | None) -> None:
        self._folder, self._waits_s, self._timeout_s = folder, waits_s, timeout_s
        self._stopwatch, self._lines = Stopwatch(), 0
        self.now_s = self.longest_s = self._stepped_s = self._busy_s = self._looked_s = 0.0
        self._work = 0, 0

    def hung_s(self, lines: int) -> float:
        """Return how long the launch has made no step if that is too long, and else 0."""
        self.now_s = self._stopwatch.read(_LOOK_S)
        waited_s = self.now_s - self._stepped_s
        if lines != self._lines:
            self._lines, self.longest_s = lines, max(self.longest_s, waited_s)
            self._stepped_s = self._busy_s = self._looked_s = self.now_s
            return 0
        if self._timeout_s:
            return waited_s * (waited_s > self._timeout_s)
        if self.now_s > self._looked_s + _LOOK_S:
            (ticks, size), self._work, self._looked_s = self._work, self._measure(), self.now_s
            if abs(self._work[0] - ticks) > 0.1 * _LOOK_S * os.sysconf("SC_CLK_TCK") or self._work[1] != size:
                self._busy_s = self.now_s
        patience_s = 20 + 3 * (max([self.longest_s, *self._waits_s]) or _FIRST_WAIT_S)
        return waited_s * (self.now_s - self._busy_s > patience_s or waited_s > _BUSY * patience_s)

    def _measure(self) -> tuple[int, int]:
        """Return the CPU time of the launch's processes on this node, srun's tasks too, and the size of its log."""
        mark, ticks = os.fsencode(f"{VARIABLE}={self._folder}\0"), 0
        for pid, (_, fields) in keeper.processes().items():
            with contextlib.suppress(OSError):
                ticks += sum(map(int, fields[11:15])) if mark in Path(f"/proc/{pid}/environ").read_bytes() else 0
        return ticks, (self._folder / "log").stat().st_size


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 2**20, 0))
        return file.read().decode(errors="replace")
    return ""


def _read_steps(folder: Path) -> tuple[int, list[float]]:
    """Return how many lines the job has written, and its good steps."""
    lines, times_s = _tail(folder / STEPS_FILE).split("\n")[:-1], list[float]()
    for line in lines:
        try:
            times_s.append(max(float(line), 1e-9))
        except ValueError:
            times_s.clear()
    return len(lines), good_steps(times_s)


def _failure(code: int, lines: int, log: str) -> tuple[Status, str]:
    """Name the failure of a launch that has ended by itself."""
    if code == 0:
        least = f"after {lines} timed steps, and {WARMUP_STEPS + LEAST_STEPS} are needed. Give it more steps"
        return "too short", f"it ended {least if lines else f'before a step was seen. {_NO_STEPS}'}"
    rows = [row[:500] for row in log.splitlines()]
    memory, error = (next(filter(None, map(pattern.search, rows)), None) for pattern in (_OUT_OF_MEMORY, _ERROR))
    said = f": {found[0].strip()}" if (found := memory or error) else ""
    ended = describe_exit(128 - code if 128 < code < 160 else code)  # a shell's code for a signal
    return "out of memory" if memory else "crashed", f"it {ended}{said}"


def launch(
    record: Launches,
    values: dict[str, str],
    folder: Path,
    rival_s: Steps,
    timeout_s: int | None,
    show: Callable[[int, float], None],
) -> Launch:
    """Run one combination, with its files in an empty folder. `show` is told the good steps and the seconds so far."""
    number, whole, env = int(folder.name), folder.absolute(), os.environ | values
    env |= {VARIABLE: str(whole), "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), env.get("PYTHONPATH")]))}
    command = [sys.executable, "-I", "-S", keeper.__file__, *shlex.split(os.environ.get(_LAUNCHER, ""))]
    command += record.words(values, number)
    watch = _Watch(whole, [one.wait_s for one in record.launches if one.wait_s], timeout_s)
    status: Status = "ok"
    cause = ""
    with open(folder / "log", "ab") as log:
        kept = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        while status == "ok":
            time.sleep(_POLL_S)
            code, (lines, good) = kept.poll(), _read_steps(folder)
            hung_s = watch.hung_s(lines)
            show(len(good), watch.now_s)
            if len(good) >= (LEAST_STEPS if code == 0 else record.steps):
                break
            if code is not None:
                status, cause = _failure(code, lines, _tail(folder / "log"))
            elif is_slower(good, rival_s):
                status = "stopped early"
            elif hung_s:
                status, cause = "hung", f"no step ended in {hung_s:.0f} s. If it needs longer, set --timeout"
                cause += f". {_NO_STEPS}" * (not lines and not record.launches)
    finally:
        kept.terminate()
        kept.wait()
    return Launch(
        number=number,
        values=values,
        status=status,
        cause=cause or None,
        log=str(whole / "log"),
        steps_s=[] if cause else good[: record.steps],
        ranks=int(_tail(folder / RANKS_FILE) or 0),
        wall_s=watch.now_s,
        wait_s=watch.longest_s,
    )
