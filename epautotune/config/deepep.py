"""The [deepep] and [deepep.search] tables."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, create_model

from epautotune.config.table import Amount, Count, Table
from epautotune.space.settings import OPS
from epautotune.transports.registry import BACKENDS, TRANSPORTS

Whole = Annotated[int, Field(ge=0, lt=2**31)]
Axis = Annotated[tuple[Whole, ...], Field(min_length=1)]


class _Search(Table):
    strategy: Literal["adaptive", "grid"] = "adaptive"
    budget_s: Amount | None = None
    max_sms: Count | None = None
    sm_tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.03
    objective: Literal["transfer", "overlap", "step"] = "transfer"
    max_steps: Count = 100
    routing: str = "round-robin"  # or "skewed", or the path of a recording
    routing_seed: Whole = 0
    max_buffer_mb: Amount | None = None
    max_restarts: Whole = 24


if TYPE_CHECKING:

    class Search(_Search):
        num_sms: Axis | None = None

    Backend = str
    _Options = Table
else:  # each transport adds its name, a key for each list of values that it sweeps, and its buffer's options
    _AXES = [t.search_key(op, k.name) for t in TRANSPORTS.values() for op in OPS for k in t.knobs if k.label]
    Search = create_model("Search", __base__=_Search, **dict.fromkeys(_AXES, (Axis | None, None)))
    Backend = Literal[BACKENDS]
    _OPTIONS = [name for t in TRANSPORTS.values() for name in t.options]
    _Options = create_model("_Options", __base__=Table, **dict.fromkeys(_OPTIONS, (bool | None, None)))


class DeepEP(_Options):
    autotune: bool = False
    autotune_warmup: Whole = 5
    autotune_repeat: Count = 10
    autotune_verbose: bool = False
    backend: Backend = "auto"
    num_sms: Count | None = None
    nvl_buffer_size: Count | None = None
    rdma_buffer_size: Count | None = None
    num_tokens: Count | None = None
    max_tokens: Count | None = None
    mode: Literal["training", "inference"] = "training"
    fp8: bool = False
    result: Path | None = None
    baseline: Path | None = None
    save_to: Path | None = None
    cache: bool = True
    cache_dir: Path | None = None
    isolate: bool | None = None  # unset: on for DeepEP, off for the torch back end
    share_gpu: bool = False
    trial_timeout_s: Amount = 30
    startup_timeout_s: Amount = 300
    compile_timeout_s: Amount = 120
    on_failure: Literal["warn", "raise"] = "warn"
    search: Search = Field(default_factory=Search)


def is_disabled() -> bool:
    """Tell whether the environment switches tuning and patching off, whatever a config says."""
    return os.environ.get("EPAUTOTUNE_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")
