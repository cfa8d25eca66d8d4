"""The config's tables, the workload that they describe, and what is wrong or assumed in it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, create_model

from epautotune.config.values import show
from epautotune.space.settings import OPS
from epautotune.space.target import Gpu, Target, Transport, Workload
from epautotune.transports.registry import BACKENDS, TRANSPORTS

Count = Annotated[int, Field(gt=0, lt=2**31)]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
Axis = Annotated[tuple[Whole, ...], Field(min_length=1)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Table(BaseModel):
    """Keys follow torchtitan's names where it has them."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Model(Table):
    dim: Count
    num_experts: Count
    top_k: Count
    num_expert_groups: Count | None = None
    num_limited_groups: Count | None = None

    name: str | None = None
    flavor: str | None = None
    hf_config: Path | None = None

    n_layers: Count = 2
    n_heads: Count | None = None
    vocab_size: Count = 256
    moe_inter_dim: Count | None = None
    num_shared_experts: Whole = 0
    score_func: Literal["softmax", "sigmoid"] = "softmax"
    route_norm: bool = False
    route_scale: Amount = 1.0
    score_before_experts: bool = False
    load_balance_coeff: Amount | None = None
    mlp_bias: bool = False

    @property
    def expert_width(self) -> int:
        return self.moe_inter_dim or self.dim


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


class _Search(Table):
    strategy: Literal["adaptive", "grid"] = "adaptive"
    budget_s: Amount | None = None
    max_sms: Count | None = None
    sm_tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.03
    objective: Literal["transfer", "overlap", "step"] = "step"
    max_steps: Count = 400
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
    name: str | None = None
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


class Config(Table):
    model: Model
    training: Training = Field(default_factory=Training)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    parallelism: Parallelism = Field(default_factory=Parallelism)
    activation_checkpoint: ActivationCheckpoint = Field(default_factory=ActivationCheckpoint)
    compile: Compile = Field(default_factory=Compile)
    deepep: DeepEP = Field(default_factory=DeepEP)

    # For messages, and no keys:
    origin: str = "config"  # the file's name
    hf_remarks: tuple[str, ...] = Field(default=(), exclude=True)  # what `hf_config` says that [model] cannot hold

    def with_deepep(self, **changes: object) -> "Config":
        return self.model_copy(update={"deepep": self.deepep.model_copy(update=changes)})


def is_torchtitans(config: Config) -> bool:
    return bool(config.model.flavor or config.parallelism.expert_parallel_comm_backend)


def tokens_per_call(config: Config) -> int:
    """Count the tokens that one rank hands to one dispatch of the job that [training] and [parallelism] describe."""
    # torchtitan 0.2 gathers the sequence before its DeepEP layer. Megatron and later torchtitans leave it split.
    return _tokens(config, 1 if is_torchtitans(config) else config.parallelism.tensor_parallel_degree)


def _tokens(config: Config, tensor_shards: int) -> int:
    training, parallelism = config.training, config.parallelism
    pipelined = parallelism.pipeline_parallel_degree > 1
    sequences = parallelism.pipeline_parallel_microbatch_size if pipelined else training.local_batch_size
    return -(-sequences * training.seq_len // (parallelism.context_parallel_degree * tensor_shards))


def data_parallel_ranks(config: Config, world_size: int) -> int:
    """Count the ranks that share a global batch. Stated degrees come first, as fewer ranks may run than train."""
    parallelism = config.parallelism
    replicas, shards = parallelism.data_parallel_replicate_degree, parallelism.data_parallel_shard_degree
    if shards > 0:
        return replicas * shards
    others = parallelism.context_parallel_degree * parallelism.tensor_parallel_degree
    return max(world_size // (others * parallelism.pipeline_parallel_degree), replicas)


def describes_batch(config: Config) -> bool:
    return bool(config.model.flavor or {"local_batch_size", "seq_len"} & config.training.model_fields_set)


def token_capacity(config: Config) -> int:
    """Return the most tokens a call may carry, which some transports must know when they allocate."""
    if config.deepep.max_tokens:
        return config.deepep.max_tokens
    stated = config.deepep.num_tokens
    if stated and not describes_batch(config):
        return stated
    # A trainer that splits each expert's weights may send the whole sequence from every tensor-parallel rank.
    whole = config.parallelism.expert_tensor_parallel_degree > 1
    return max(stated or 0, _tokens(config, 1) if whole else tokens_per_call(config))


def target_of(
    config: Config, transport: Transport, release: str, gpu: Gpu, num_ranks: int, num_nodes: int = 1
) -> Target:
    model, deepep = config.model, config.deepep
    groups = model.num_expert_groups or 1
    workload = Workload(
        hidden=model.dim,
        num_experts=model.num_experts,
        top_k=model.top_k,
        num_tokens=deepep.num_tokens or tokens_per_call(config),
        num_ranks=num_ranks,
        num_expert_groups=groups,
        num_limited_groups=model.num_limited_groups or groups,
        dtype=(config.training.mixed_precision_param or "float32") if transport.plain else "bfloat16",
        fp8=deepep.fp8,
        mode=deepep.mode,
    )
    options = transport.choose_options(workload, transport.stated_options(deepep))
    return Target(transport, release, gpu, workload, num_nodes, token_capacity(config), options=options)


def conflicts(config: Config) -> Iterator[str]:
    """Describe the keys that contradict each other, without the file's name."""
    yield from routing_conflicts(config.model)
    parallelism, batch = config.parallelism, config.training.local_batch_size
    if (shards := parallelism.data_parallel_shard_degree) < 1 and shards != -1:
        yield f"[parallelism] data_parallel_shard_degree = {shards} is out of range. Use 1 or more, or -1 for the rest."
    if parallelism.expert_tensor_parallel_degree not in (1, parallelism.tensor_parallel_degree):
        yield (
            f"[parallelism] expert_tensor_parallel_degree = {parallelism.expert_tensor_parallel_degree} differs from "
            f"tensor_parallel_degree = {parallelism.tensor_parallel_degree}. Make them equal, or set it to 1."
        )
    if parallelism.pipeline_parallel_degree > 1 and batch % parallelism.pipeline_parallel_microbatch_size:
        yield (
            f"[parallelism] pipeline_parallel_microbatch_size = {parallelism.pipeline_parallel_microbatch_size} does "
            f"not divide [training] local_batch_size = {batch}. Change one of them."
        )
    most, tuned = config.deepep.max_tokens, config.deepep.num_tokens
    if most and tuned and most < tuned:
        yield f"[deepep] max_tokens = {most} is less than num_tokens = {tuned}. Raise it, or tune for fewer tokens."
    elif most and not tuned and describes_batch(config) and most < (sent := tokens_per_call(config)):
        yield f"[deepep] max_tokens = {most} is less than the {sent} tokens a call that [training] gives. Raise it."


def routing_conflicts(model: Model) -> Iterator[str]:
    experts, groups, kept = model.num_experts, model.num_expert_groups, model.num_limited_groups
    if model.top_k > experts:
        yield f"[model] top_k = {model.top_k} is more than num_experts = {experts}. Lower top_k."
    elif groups is None:
        if kept not in (None, 1):
            yield f"[model] num_limited_groups = {kept} needs num_expert_groups. Set both, or neither."
    elif experts % groups:
        yield f"[model] num_expert_groups = {groups} does not divide num_experts = {experts}. Use a count that does."
    elif kept and kept > groups:
        yield f"[model] num_limited_groups = {kept} is more than num_expert_groups = {groups}. Lower it."
    elif kept and kept * (experts // groups) < model.top_k:
        yield (
            f"[model] num_limited_groups = {kept} of {groups} groups leaves a token {kept * (experts // groups)} "
            f"experts, fewer than top_k = {model.top_k}. Allow more groups, or lower top_k."
        )


def assumed_tokens(config: Config) -> str | None:
    """Describe the tokens of a call, if a default went into them."""
    defaults = " and ".join(f"{key} = {getattr(getattr(config, table), key)}" for table, key in _unset(config))
    return f"{tokens_per_call(config)} tokens a call, from the default {defaults}" if defaults else None


def how_to_state(config: Config, ranks_assumed: bool) -> str | None:
    """Name the keys that would replace the defaults, if there are any."""
    unset = _unset(config) + [("parallelism", "expert_parallel_degree")] * ranks_assumed
    keys = ", ".join(f"[{table}] {key}" for table, key in unset)
    return f"If your job differs, set {keys}, or use `epautotune run`, which reads the job's calls" if keys else None


def remarks(config: Config) -> list[str]:
    """Say where the job's calls will differ from those that are tuned."""
    found, degree = list(config.hf_remarks), config.parallelism.expert_tensor_parallel_degree
    if degree > 1 and is_torchtitans(config):
        found.append("torchtitan does not run DeepEP with an expert_tensor_parallel_degree above 1")
    elif degree > 1:
        found.append(
            f"with expert_tensor_parallel_degree = {degree}, Megatron gives DeepEP {degree} times the ranks, experts "
            "and top-k. Multiply expert_parallel_degree, num_experts and top_k by it and remove it, or use "
            "`epautotune run`"
        )
    return found


def _unset(config: Config) -> list[tuple[str, str]]:
    """List the keys that the tokens of a call depend on, and that the user did not write."""
    if config.deepep.num_tokens:
        return []
    pipelined = config.parallelism.pipeline_parallel_degree > 1
    batch = ("parallelism", "pipeline_parallel_microbatch_size") if pipelined else ("training", "local_batch_size")
    places = batch, ("training", "seq_len")
    return [(table, key) for table, key in places if key not in getattr(config, table).model_fields_set]
