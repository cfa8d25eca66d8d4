"""A config that tunes and benchmarks in seconds."""

SEARCH = "num_sms = [20, 24]\ndispatch_nvl_chunk = [8]"


def write_config(folder, backend="deepep", num_experts=16, search=SEARCH):
    if backend == "torch":
        search = "num_sms = [2]\ndispatch_nvl_chunk = [16]"
    path = folder / "job.toml"
    path.write_text(
        f"""
[model]
dim = 256
num_experts = {num_experts}
top_k = 2
moe_inter_dim = 16

[training]
local_batch_size = 1
seq_len = 64

[deepep]
backend = "{backend}"
autotune_warmup = 1
autotune_repeat = 5

[deepep.search]
combine_nvl_chunk = [4]
{search}
"""
    )
    return path
