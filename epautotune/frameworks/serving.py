"""What a server says of itself at its first dispatch: its prefill size, its overlap, and the time that it has."""

import contextlib
import math
import sys
import time
import traceback
from typing import Any, NamedTuple

from epautotune.cluster.processes import STARTED


class Server(NamedTuple):
    prefill_tokens: int = 0  # on one rank. 0 if not known
    may_overlap: bool = True  # compute with DeepEP
    timeout_s: float = math.inf


def calling_server() -> Server | None:
    """Describe the server whose code makes this call, if one does. An RL process holds a trainer too."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    # The time that an unknown release has: vLLM always starts with a profile run, but SGLang may start with a client.
    for name, describe, timeout_s in (("vllm.", _vllm, math.inf), ("sglang.", _sglang, 0)):
        if scopes := [frame.f_locals for frame in frames if frame.f_globals.get("__name__", "").startswith(name)]:
            callers = [scope.get("self") for scope in scopes]
            # Both run a model's shared experts beside the transfer.
            shares = any(getattr(one, f"shared_expert{s}", None) is not None for one in callers for s in ("", "s"))
            with contextlib.suppress(AttributeError, LookupError, StopIteration):  # of another release
                server = describe(callers)
                return server._replace(may_overlap=server.may_overlap or shares)
            return Server(timeout_s=timeout_s)
    return None


def _vllm(callers: list[Any]) -> Server:
    """Its first dispatch is the profile run's, which has the prefill size."""
    config = next(caller.vllm_config for caller in callers if hasattr(caller, "vllm_config"))
    left_s = sys.modules["vllm.envs"].VLLM_ENGINE_READY_TIMEOUT_S - (time.time() - STARTED)
    # Compiles and captures are still to come. A limit that has passed is not in force.
    return Server(0, config.parallel_config.use_ubatching, left_s / 2 if left_s > 0 else math.inf)


def _sglang(_: list[Any]) -> Server:
    """Its first dispatch is a short warm-up request's, under the scheduler's watchdog, or else a client's."""
    moe, context = sys.modules["sglang.srt.layers.moe.utils"], sys.modules["sglang.srt.runtime_context"]
    schedule = context.get_schedule()
    tokens = max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens
    timeout_s = 0 if context.get_serving().skip_server_warmup else context.get_device().watchdog_timeout
    overlaps = moe.is_tbo_enabled() or moe.is_sbo_enabled()
    return Server(tokens // context.get_parallel().attn_tp_size, overlaps, timeout_s)
