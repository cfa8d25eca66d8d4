"""Measures what one GPU can measure honestly. Without a GPU it rehearses the same code on the CPU, at toy sizes.

Run from the repository's root: python -m benchmarks.one_gpu [--torchtitan FOLDER] [PART ...]

No transfer is timed: ranks that share a GPU take turns on it, so their times would be those of time slices.
Each part has a process of its own, so one that fails or hangs costs no other. The exit code is 1 if any failed.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import layer, overhead
from benchmarks.stress.processes import descendants, send
from tests.support.deep_ep_env import LOOPBACK, ROOT, double_env
from tests.tuning import planted

HELD_SMS = (4, 8, 16, 24, 32, 48, 64)
COMPILED_SMS = (8, 16, 32)
_MB = 2**20
_SKIPPED = 77  # a part's exit code
_HOLD_LIMIT_S = 10
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, _MAX_DYNAMIC_SHARED_SIZE_BYTES = 97, 8  # cuda.h: of a device, of a function

# PTX, which the driver compiles itself, so that no CUDA toolkit is needed. Block b writes its SM's number plus 1 to
# words[1 + b], and sleeps until words[0] is set or the limit has passed.
HOLD_PTX = f"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry hold(.param .u64 words)
{{
    .reg .pred %done;
    .reg .u32 %block, %sm, %released;
    .reg .u64 %words, %mine, %now, %limit;
    ld.param.u64 %words, [words];
    mov.u32 %block, %ctaid.x;
    mad.wide.u32 %mine, %block, 4, %words;
    mov.u32 %sm, %smid;
    add.u32 %sm, %sm, 1;
    st.volatile.u32 [%mine+4], %sm;
    membar.sys;
    mov.u64 %limit, %globaltimer;
    add.u64 %limit, %limit, {_HOLD_LIMIT_S * 10**9};
WAIT:
    nanosleep.u32 100000;
    ld.volatile.u32 %released, [%words];
    mov.u64 %now, %globaltimer;
    setp.ne.u32 %done, %released, 0;
    setp.gt.or.u64 %done, %now, %limit, %done;
    @!%done bra WAIT;
    ret;
}}
"""


class Skipped(Exception):
    """Says why a part cannot be measured here."""


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def switch(args: argparse.Namespace, device: torch.device) -> None:
    """The host time that the switch adds to a call, on this host's CPU, over the double without its transfers."""
    worst_us = overhead.print_table() if device.type == "cuda" else overhead.print_table(calls=20, repeats=2)
    print(f"\nThe most is {worst_us:.1f} us, and the aim is under {overhead.LIMIT_US} us.")


def peak_host_mb(pid: int) -> float:
    """Return the most memory that a process has had resident, or 0 if it has ended."""
    with contextlib.suppress(OSError, IndexError):
        text = Path(f"/proc/{pid}/status").read_text()
        return int(text.partition("VmHWM:" if "VmHWM:" in text else "VmRSS:")[2].split()[0]) / 1024
    return 0


def watch_tune(folder: Path, device: torch.device) -> tuple[float, float, float]:
    """Tune on one rank, and return the seconds of its worker's start, and its peak MB on the host and on the GPU."""
    config, result = planted.config(1, backend="torch", isolate=True, cache_dir=str(folder)), folder / "tuned.json"
    config["deepep"]["search"] = {}
    (folder / "job.yaml").write_text(json.dumps(config))

    def free_mb() -> float:
        return torch.cuda.mem_get_info(device)[0] / _MB if device.type == "cuda" else 0

    free, host_mb = [free_mb()], 0.0
    command = [sys.executable, "-m", "epautotune", "tune", folder / "job.yaml", "-o", result]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as tune:
        while tune.poll() is None:
            # Every worker leads a session, which a rank does not.
            for pid in descendants([tune.pid]):
                with contextlib.suppress(ProcessLookupError):
                    host_mb = max(host_mb, peak_host_mb(pid) if os.getsid(pid) == pid else 0)
            # Counted from the worker's birth, which leaves out the CUDA context of its rank.
            free = [*free, free_mb()] if host_mb else [free_mb()]
            time.sleep(0.02)
    if tune.returncode or not host_mb:
        problem = "failed" if tune.returncode else "started no worker"
        raise RuntimeError(f"the tune {problem}:\n{(folder / 'log').read_text()}")
    return json.loads(result.read_text())["tuning"]["seconds"]["start"], host_mb, free[0] - min(free)


def worker(args: argparse.Namespace, device: torch.device) -> None:
    """A worker's start-up time and peak memory, on one rank of the torch back end with a tiny model."""
    print_header("Tune", "Start and first rounds, s", "Host memory, MB", "GPU memory, MB")
    for number in range(3 if device.type == "cuda" else 1):  # the first may find the file cache cold
        with tempfile.TemporaryDirectory() as folder:
            start_s, host_mb, gpu_mb = watch_tune(Path(folder), device)
        on_gpu = f"{gpu_mb:.0f}" if device.type == "cuda" else "skipped: needs a GPU"
        print_row(number + 1, f"{start_s:.1f}", f"{host_mb:.0f}", on_gpu)


def compile_times_s(deep_ep: Any, group: dist.ProcessGroup, num_sms: int, device: torch.device) -> dict[str, float]:
    """Return how much longer each of a layer's four calls takes the first time, on a new buffer of one rank."""
    tokens, hidden, experts = (4096, 7168, 8) if device.type == "cuda" else (16, 256, 8)
    sms = {"num_sms_dispatch_api": num_sms, "num_sms_combine_api": num_sms}
    buffer = deep_ep.HybridEPBuffer(group, hidden, tokens, experts, **sms)
    x = torch.ones(tokens, hidden, dtype=torch.bfloat16, device=device)
    routing_map = torch.eye(experts, dtype=torch.bool, device=device).repeat(tokens // experts, 1)
    routed = {"routing_map": routing_map, "probs": routing_map.float(), "num_of_experts_per_rank": experts}
    times_s: dict[str, list[float]] = {}

    def timed(name: str, call: Callable[..., tuple], **keywords: Any) -> tuple:
        began = time.perf_counter()
        outputs = call(**keywords)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times_s.setdefault(name, []).append(time.perf_counter() - began)
        return outputs

    dispatch, combine = buffer.dispatch_with_permute, buffer.combine_with_unpermute
    for _ in range(2):
        rows, probs, _, _, handle = timed("Dispatch and scan", dispatch, hidden=x, **routed)
        summed = timed("Combine", combine, hidden=rows, handle=handle)[0]
        rows = timed("Dispatch with a handle", dispatch, hidden=x, handle=handle, num_permuted_tokens=len(rows))[0]
        timed("Combine with weights", combine, hidden=rows, probs=probs, handle=handle)
        if not torch.equal(summed, x):
            raise RuntimeError("Hybrid-EP did not return the rows that it was sent")
    return {name: first - second for name, (first, second) in times_s.items()}


def compiles(args: argparse.Namespace, device: torch.device) -> None:
    """The time that Hybrid-EP takes to compile the kernels of one setting, on one rank."""
    if device.type == "cpu":
        os.environ.update(double_env("hybrid"))
        sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
    if not importlib.util.find_spec("deep_ep") or not hasattr(importlib.import_module("deep_ep"), "HybridEPBuffer"):
        raise Skipped("Hybrid-EP is not installed")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    for num_sms in COMPILED_SMS:
        times_s = compile_times_s(sys.modules["deep_ep"], dist.group.WORLD, num_sms, device)
        if num_sms == COMPILED_SMS[0]:
            print_header("SMs", *(f"{name}, s" for name in times_s))
        print_row(num_sms, *(f"{max(seconds, 0):.1f}" for seconds in times_s.values()))
    dist.destroy_process_group()
    if device.type == "cpu":
        raise Skipped("the calls ran on the double, which compiles nothing")


def layers(args: argparse.Namespace, device: torch.device) -> None:
    """Our layer's routing, permutes and scaling beside torchtitan's, without transfers or expert GEMMs."""
    if not args.torchtitan:
        raise Skipped("needs --torchtitan FOLDER, from `pip install --no-deps --target FOLDER torchtitan==0.2.2`")
    tokens, rounds = (4096, 21) if device.type == "cuda" else (16, 1)
    print(f"{tokens} tokens a rank, median of {rounds} rounds\n")
    layer.compare_layers(layer.import_torchtitan(args.torchtitan), tokens, rounds, device)


class Holder:
    """Keeps SMs from other kernels. Each of its blocks takes all the shared memory of one, and does no work."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # torch's streams do not wait for the default one
        self._words = torch.zeros(1 + max(HELD_SMS), dtype=torch.int32).pin_memory()  # both sides see its changes
        torch.cuda.synchronize(device)  # makes torch's context the current one, for the driver's calls
        self._driver = ctypes.CDLL("libcuda.so.1")
        gpu, shared, module, self._kernel = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuCtxGetDevice", ctypes.byref(gpu))
        self._call("cuDeviceGetAttribute", ctypes.byref(shared), _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu)
        self._call("cuModuleLoadData", ctypes.byref(module), HOLD_PTX.encode())
        self._call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"hold")
        self._call("cuFuncSetAttribute", self._kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        self._shared_bytes = shared.value

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUresult {code}")

    @contextlib.contextmanager
    def holding(self, num_sms: int) -> Iterator[None]:
        """Hold that many SMs for the whole block, or raise. Synchronising the whole device in it would wait for us."""
        if not num_sms:
            yield
            return
        words, address = self._words.zero_().numpy(), ctypes.c_void_p(self._words.data_ptr())
        parameters, stream = (ctypes.c_void_p * 1)(ctypes.addressof(address)), ctypes.c_void_p(self._stream.cuda_stream)
        self._call("cuLaunchKernel", self._kernel, num_sms, 1, 1, 1, 1, 1, self._shared_bytes, stream, parameters, None)
        try:
            sms = words[1 : 1 + num_sms]
            while not sms.all() and not self._stream.query():
                time.sleep(0.001)
            if (held := len(set(sms.tolist()) - {0})) != num_sms:
                raise RuntimeError(f"{num_sms} blocks held {held} SMs")
            yield
            if self._stream.query():
                raise RuntimeError(f"the SMs were let go after {_HOLD_LIMIT_S} s, before the work beside them ended")
        finally:
            words[0] = 1
            self._stream.synchronize()


def gemm_slowdowns(
    work: Callable[[], object], holder: Holder, counts: list[int], device: torch.device
) -> tuple[float, list[float]]:
    """Return the milliseconds of `work` alone, and how many times as long it takes with each count of SMs held."""
    layer.time_ms(work, device, calls=200)  # raises the clocks, and loads the kernel, which would wait for a holder
    rounds = []
    for _ in range(7):  # interleaved, so that a GPU that warms up slows every count alike
        times = []
        for num_sms in (0, *counts):
            with holder.holding(num_sms):
                times.append(layer.time_ms(work, device, calls=30))
        rounds.append(times)
    alone, *beside = zip(*rounds, strict=True)
    ratios = [[held / free for held, free in zip(column, alone, strict=True)] for column in beside]
    return statistics.median(alone), list(map(statistics.median, ratios))


def gemm(args: argparse.Namespace, device: torch.device) -> None:
    """How much longer an expert's BF16 GEMM takes while another kernel holds N SMs."""
    if device.type != "cuda":
        raise Skipped("a CPU has no SMs to hold")
    total = torch.cuda.get_device_properties(device).multi_processor_count
    holder, counts = Holder(device), [count for count in HELD_SMS if count < total]
    print_header("Shape", "Rows", "Alone, ms", *(f"{count} SMs" for count in counts))
    print_row(f"In proportion to {total} SMs", "", "", *(f"{count / (total - count):+.1%}" for count in counts))
    for name, (dim, _, _, width, _) in layer.SHAPES.items():
        for rows in (8192, 32768):  # with fewer, the smallest shape would time the host's launches
            x, weight, out = (
                torch.randn(shape, dtype=torch.bfloat16, device=device)
                for shape in ((rows, dim), (width, dim), (rows, width))
            )
            alone_ms, ratios = gemm_slowdowns(functools.partial(torch.mm, x, weight.T, out=out), holder, counts, device)
            print_row(name, rows, f"{alone_ms:.3f}", *(f"{ratio - 1:+.1%}" for ratio in ratios))


# The slowest comes last, so that a visit that is cut short has the others.
PARTS = {part.__name__: part for part in (gemm, layers, worker, switch, compiles)}


def run_here(name: str, args: argparse.Namespace) -> int:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        PARTS[name](args, device)
    except Skipped as reason:
        print(f"\nSkipped {name}: {reason}.")
        return _SKIPPED
    return 0


def run_apart(name: str, args: argparse.Namespace) -> str:
    """Run one part in a new process, and say how it ended."""
    command = [sys.executable, "-u", "-m", "benchmarks.one_gpu", name, "--here"]
    command += ["--torchtitan", str(args.torchtitan.resolve())] if args.torchtitan else []
    env = {"NCCL_SOCKET_IFNAME": "lo", **LOOPBACK, **os.environ}
    with subprocess.Popen(command, cwd=ROOT, env=env) as process:
        try:
            code = process.wait(args.timeout_s)
        except subprocess.TimeoutExpired:
            return f"FAILED, as it took over {args.timeout_s:g} s"
        finally:
            if process.poll() is None:
                send(signal.SIGKILL, [process.pid, *descendants([process.pid])])
    ran = "measured" if torch.cuda.is_available() else "rehearsed"
    return {0: ran, _SKIPPED: "skipped"}.get(code, f"FAILED with exit code {code}")


def main() -> int:
    parts = "\n".join(f"  {name:9}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks.one_gpu",
        description=__doc__,
        epilog=f"parts:\n{parts}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", metavar="PART", nargs="*", help="default: all")
    parser.add_argument("--torchtitan", metavar="FOLDER", type=layer.torchtitan_folder, help="that holds version 0.2.2")
    parser.add_argument("--timeout-s", type=float, default=300, help="for each part (default: %(default)s)")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part named {unknown[0]}. Choose from {', '.join(PARTS)}")
    if not args.timeout_s > 0:
        parser.error("--timeout-s must be above 0")
    if args.here:
        return run_here(args.parts[0], args)
    on_gpu = torch.cuda.is_available()
    where = f"{torch.cuda.get_device_name(0)}, CUDA {torch.version.cuda}" if on_gpu else "REHEARSAL without a GPU"
    print(f"# {where}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    outcomes = {}
    for name in args.parts or PARTS:
        print(f"\n## {name}{'' if on_gpu else ' (rehearsal)'}\n\n{PARTS[name].__doc__}\n", flush=True)
        outcomes[name] = run_apart(name, args)
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    if not on_gpu:
        print("This was a rehearsal on the CPU. None of its figures is a measurement of a GPU.")
    return int(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
