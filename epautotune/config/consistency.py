"""Keys that are fine one by one and wrong together."""

from collections.abc import Iterator

from epautotune.config.schema import Config, Model, describes_batch, tokens_per_call


def conflicts(config: Config) -> Iterator[str]:
    """Describe the keys that contradict each other, without the file's name."""
    yield from _routing(config.model)
    parallelism, batch = config.parallelism, config.training.local_batch_size
    if parallelism.data_parallel_shard_degree == 0 or parallelism.data_parallel_shard_degree < -1:
        yield (
            f"[parallelism] data_parallel_shard_degree = {parallelism.data_parallel_shard_degree} is out of range. "
            "Use 1 or more, or -1 for all the ranks that are left."
        )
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
    yield from _capacity(config)


def _capacity(config: Config) -> Iterator[str]:
    most, tuned = config.deepep.max_tokens, config.deepep.num_tokens
    if most and tuned and most < tuned:
        yield f"[deepep] max_tokens = {most} is less than num_tokens = {tuned}. Raise it, or tune for fewer tokens."
    elif most and not tuned and describes_batch(config) and most < (sent := tokens_per_call(config)):
        yield f"[deepep] max_tokens = {most} is less than the {sent} tokens a call that [training] gives. Raise it."


def _routing(model: Model) -> Iterator[str]:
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
