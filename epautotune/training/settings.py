"""What `train` and `verify` make of a config. Needs no torch."""

import math

from epautotune.config.schema import Config, describes_batch
from epautotune.errors import InputError

_NOT_IMPLEMENTED = (
    "tensor_parallel_degree",
    "expert_tensor_parallel_degree",
    "context_parallel_degree",
    "pipeline_parallel_degree",
)


def trainable(config: Config) -> Config:
    """The config with a batch that matches `num_tokens`, where only that is given. Refuses what cannot be trained."""
    for key in _NOT_IMPLEMENTED:
        if (degree := getattr(config.parallelism, key)) > 1:
            raise InputError(
                f"{config.origin}: [parallelism] {key} = {degree}, but `train` and `verify` have only data and expert "
                f"parallelism. Add --set parallelism.{key}=1; `tune` takes the file as it is."
            )
    if config.deepep.mode != "training":
        raise InputError(
            f'{config.origin}: [deepep] mode = "{config.deepep.mode}" prepares no backward calls. '
            "Add --set deepep.mode=training."
        )
    if config.model.vocab_size < 256:
        raise InputError(
            f"{config.origin}: [model] vocab_size = {config.model.vocab_size} is too small for text read as bytes. "
            "Set it to 256 or more."
        )
    training, num_tokens = config.training, config.deepep.num_tokens
    if num_tokens is None or describes_batch(config):
        return config
    seq_len = next(length for length in range(training.seq_len, 0, -1) if num_tokens % length == 0)
    batch = {"local_batch_size": num_tokens // seq_len, "seq_len": seq_len}
    return config.model_copy(update={"training": training.model_copy(update=batch)})


def shard_degree(config: Config, world_size: int) -> int | None:
    """Over how many ranks FSDP shards. None where the config names neither data-parallel degree."""
    parallelism = config.parallelism
    if not {"data_parallel_replicate_degree", "data_parallel_shard_degree"} & parallelism.model_fields_set:
        return None
    replicate, shard = parallelism.data_parallel_replicate_degree, parallelism.data_parallel_shard_degree
    degree = world_size // replicate if shard == -1 else shard
    if replicate * degree != world_size:
        raise InputError(
            f"{config.origin}: [parallelism] data_parallel_replicate_degree = {replicate} and "
            f"data_parallel_shard_degree = {shard} do not multiply to the job's {world_size} rank(s). "
            "Change them, or the number of ranks."
        )
    return degree if degree > 1 else None


def expert_shard_degree(degree: int, group_size: int) -> int:
    """What is left of FSDP's degree for the experts, which expert parallelism has split already."""
    return degree // math.gcd(degree, group_size)


def learning_rate(config: Config) -> float:
    return config.optimizer.lr or 3e-3 * min(256 / config.model.dim, 1)
