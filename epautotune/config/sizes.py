"""What to tell the user about a config's sizes: which are defaults, and where a job sends something else."""

import itertools

from epautotune.config.schema import Config, is_torchtitans, tokens_per_call

_RUN = "`epautotune run` needs no sizes, as it reads them from the job's calls"


def assumed_tokens(config: Config) -> str | None:
    """Describe the tokens of a call, if a default went into them."""
    defaults = " and ".join(f"{key} = {getattr(getattr(config, table), key)}" for table, key in _unset(config))
    return f"{tokens_per_call(config)} tokens a call, from the default {defaults}" if defaults else None


def how_to_state(config: Config, ranks_assumed: bool) -> str | None:
    """Name the keys that would replace the defaults, if there are any."""
    unset = _unset(config) + [("parallelism", "expert_parallel_degree")] * ranks_assumed
    by_table = itertools.groupby(sorted(unset, key=lambda place: place[0] != "training"), lambda place: place[0])
    keys = ", and ".join(f"[{table}] {' and '.join(key for _, key in places)}" for table, places in by_table)
    return f"If your job differs, set {keys}. {_RUN}" if keys else None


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
    return [
        (table, key)
        for table, key in (batch, ("training", "seq_len"))
        if key not in getattr(config, table).model_fields_set
    ]
