"""The workload that a config describes."""

from epautotune.config.schema import Config
from epautotune.space.target import Gpu, Target, Workload
from epautotune.transports.base import Transport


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
