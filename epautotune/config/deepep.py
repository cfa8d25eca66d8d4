"""The [deepep] and [deepep.search] tables."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from epautotune.config.table import Amount, Count, Table

Whole = Annotated[int, Field(ge=0, lt=2**31)]
Axis = Annotated[tuple[Whole, ...], Field(min_length=1)]


class Search(Table):
    strategy: Literal["adaptive", "grid"] = "adaptive"
    num_sms: Axis | None = None
    dispatch_nvl_chunk: Axis | None = None
    dispatch_rdma_chunk: Axis | None = None
    combine_nvl_chunk: Axis | None = None
    combine_rdma_chunk: Axis | None = None
    num_qps: Axis | None = None
    budget_s: Amount | None = None
    max_sms: Count | None = None
    sm_tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.03
    objective: Literal["transfer", "overlap"] = "transfer"
    routing: str = "round-robin"  # or "skewed", or the path of a recording
    routing_seed: Whole = 0
    max_buffer_mb: Amount | None = None
    max_restarts: Whole = 12


class DeepEP(Table):
    autotune: bool = False
    autotune_warmup: Whole = 5
    autotune_repeat: Count = 10
    autotune_verbose: bool = False
    backend: Literal["auto", "deepep", "deepep-v1", "deepep-v2", "torch"] = "auto"
    num_sms: Count | None = None
    nvl_buffer_size: Count | None = None
    rdma_buffer_size: Count | None = None
    num_tokens: Count | None = None
    mode: Literal["training", "inference"] = "training"
    fp8: bool = False
    result: Path | None = None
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
