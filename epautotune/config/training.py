"""The tables that describe the training job. Their names follow torchtitan's."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from epautotune.config.table import Amount, Count, Table
from epautotune.config.values import show


def _number_or_text(value: Any) -> int | str:
    """Keep what is no batch size as text. The key is the framework's, so no value of it may stop a start."""
    try:
        return TypeAdapter(Annotated[int, Field(lt=2**31)]).validate_python(value)
    except ValidationError:
        return value if isinstance(value, str) else show(value)


class Training(Table):
    local_batch_size: Count = 8
    global_batch_size: Annotated[str | int, BeforeValidator(_number_or_text)] = -1  # -1: no accumulation
    seq_len: Count = 512
    steps: Count = 30
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    max_norm: Amount = 1.0
    mixed_precision_param: Literal["bfloat16", "float32"] | None = None  # unset: BF16 on GPUs, FP32 on CPUs
    dataset_path: Path | None = None


class Optimizer(Table):
    lr: Amount | None = None  # unset: 3e-3 up to dim 256, and lower in proportion above
    weight_decay: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.1


class Parallelism(Table):
    expert_parallel_degree: Count | None = None
    data_parallel_replicate_degree: Count = 1
    data_parallel_shard_degree: int = -1  # -1: the remaining ranks. `train` shards only if this or the above is set
    context_parallel_degree: Count = 1
    tensor_parallel_degree: Count = 1
    expert_tensor_parallel_degree: Count = 1
    pipeline_parallel_degree: Count = 1
    pipeline_parallel_microbatch_size: Count = 1
    expert_parallel_comm_backend: str | None = None  # torchtitan's key. It only tells whose file this is


class ActivationCheckpoint(Table):
    mode: Literal["none", "selective", "full"] = "none"


class Compile(Table):
    enable: bool = False
    backend: str = "inductor"
    eager_modules: tuple[str, ...] = ()
