"""What a torchtitan 0.2 TOML means: the shapes behind its flavors, its defaults, and the keys that are its own."""

import re
from typing import Any

from epautotune.config.values import spelling
from epautotune.log import logger
from epautotune.transports.registry import TRANSPORTS

_DEEPSEEK = {"score_func": "softmax", "num_shared_experts": 2, "load_balance_coeff": 1e-3}
_QWEN3 = {"score_func": "softmax", "route_norm": True, "load_balance_coeff": 1e-3}
_LLAMA4 = {"score_func": "sigmoid", "num_shared_experts": 1, "score_before_experts": True, "load_balance_coeff": 1e-3}
_GPT_OSS = {"score_func": "softmax", "route_norm": True, "mlp_bias": True, "load_balance_coeff": 1e-3}


def _shape(family: dict[str, Any], *sizes: int, **routing: Any) -> dict[str, Any]:
    names = ("dim", "num_experts", "top_k", "moe_inter_dim", "n_layers", "vocab_size")
    return family | dict(zip(names, sizes, strict=True)) | routing


FLAVORS = {
    "deepseek_v3": {
        "debugmodel": _shape(_DEEPSEEK, 256, 8, 3, 256, 6, 2048),
        "16B": _shape(_DEEPSEEK, 2048, 64, 6, 1408, 27, 102400),
        "236B": _shape(
            _DEEPSEEK, 5120, 160, 6, 1536, 60, 102400, num_expert_groups=8, num_limited_groups=3, route_scale=16.0
        ),
        "671B": _shape(_DEEPSEEK, 7168, 256, 8, 2048, 61, 129280, num_expert_groups=8, num_limited_groups=4)
        | {"num_shared_experts": 1, "score_func": "sigmoid", "route_norm": True, "route_scale": 2.5},
    },
    "qwen3": {
        "debugmodel_moe": _shape(_QWEN3, 256, 64, 8, 768, 8, 2048),
        "30B-A3B": _shape(_QWEN3, 2048, 128, 8, 768, 48, 151936),
        "235B-A22B": _shape(_QWEN3, 4096, 128, 8, 1536, 94, 151936),
    },
    "llama4": {
        "debugmodel": _shape(_LLAMA4, 256, 8, 1, 512, 6, 2048),
        "17bx16e": _shape(_LLAMA4, 5120, 16, 1, 8192, 48, 202048),
        "17bx128e": _shape(_LLAMA4, 5120, 128, 1, 8192, 48, 202048),
    },
    "gpt_oss": {
        "debugmodel": _shape(_GPT_OSS, 256, 8, 4, 2880, 4, 201088),
        "20b": _shape(_GPT_OSS, 2880, 32, 4, 2880, 24, 201088),
        "120b": _shape(_GPT_OSS, 2880, 128, 4, 2880, 36, 201088),
    },
}
DEFAULT_BATCH = {"local_batch_size": 8, "seq_len": 2048}
_DENSE = re.compile(r"(llama3|llama3_ft|flux|vlm) .*|qwen3 (debugmodel|[\d.]+b)")
# These change the attention or the transport, not the MoE's shape.
_VARIANT = re.compile(r"(_(deepep|irope|flex_attn|flex|varlen))+$")

_OWN_KEYS = {
    "": "job profiling metrics lr_scheduler checkpoint quantize comm memory_estimation fault_tolerance experimental "
    "validation debug",
    "model": "hf_assets_path tokenizer_path converters print_after_conversion",
    "optimizer": "name beta1 beta2 eps implementation early_step_in_backward",
    "training": "dataset global_batch_size enable_cpu_offload dtype mixed_precision_reduce gc_freq gc_debug dataloader "
    "deterministic debug_moe_force_load_balance",
    "parallelism": "fsdp_reshard_after_forward disable_loss_parallel enable_async_tensor_parallel "
    "enable_compiled_autograd module_fqns_per_model_part pipeline_parallel_first_stage_less_layers "
    "pipeline_parallel_last_stage_less_layers pipeline_parallel_layers_per_stage pipeline_parallel_schedule "
    "pipeline_parallel_schedule_csv pipeline_parallel_expert_parallel_overlap context_parallel_load_balancer "
    "context_parallel_rotate_method expert_parallel_comm_backend",
    "activation_checkpoint": "selective_ac_option per_op_sac_force_recompute_mm_shapes_by_fqns early_stop "
    "memory_budget visualize_memory_budget_pareto preserve_rng_state determinism_check debug",
    "compile": "components",
    "deepep": "sync_comm_stream fused_weighted_scatter_add fused_silu_gate_prob",  # Nous Research's fork
}


def own_keys(table: str) -> list[str]:
    """List what torchtitan reads in a table, or at the top level, and we never refuse."""
    return _OWN_KEYS.get(table, "").split()


def flavor_shape(name: str, flavor: str) -> dict[str, Any] | None:
    flavors = FLAVORS.get(_family(name), {})
    return next((dict(shape) for known, shape in flavors.items() if _plain(known) == _plain(flavor)), None)


def why_no_shape(name: str, flavor: str) -> str:
    """Give the cause and a remedy, for a name and flavor that `flavor_shape` does not know."""
    family = _family(name)
    if _DENSE.fullmatch(f"{family} {_plain(flavor)}"):
        return f"{name} {flavor} is a dense model, which has no experts to send tokens to. Name an MoE model"
    if family not in FLAVORS:
        return f'name = "{name}" is not a known torchtitan MoE model. Use one of {", ".join(FLAVORS)}'
    cause = f'flavor = "{flavor}" is not a known MoE flavor of {family}' if flavor else "flavor is missing"
    return f"{cause}. Use one of {', '.join(FLAVORS[family])}"


def _family(name: str) -> str:
    """Drop the name that an experiment puts first, as in simple_fsdp.deepseek_v3."""
    return spelling(name).rpartition(".")[2]


def _plain(flavor: str) -> str:
    return _VARIANT.sub("", spelling(flavor[:100]))


def implied_keys(tables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the values of ours that torchtitan's own values stand for."""

    def word(table: str, key: str) -> str:
        return spelling(str(tables.get(table, {}).get(key) or ""))

    implied: dict[str, dict[str, Any]] = {}
    if word("model", "flavor") and word("activation_checkpoint", "mode") == "memory_budget":
        implied["activation_checkpoint"] = {"mode": "selective"}  # the compiler picks what to recompute
    # Its "deepep" is what `auto` takes on GPUs, and its "standard" names no part of DeepEP.
    named = word("parallelism", "expert_parallel_comm_backend").replace("_", "")
    backends = {backend.replace("-", ""): backend for backend in TRANSPORTS}
    if named not in ("", "standard", "deepep", *backends):  # no error, as a later torchtitan may know it
        logger.warning('expert_parallel_comm_backend = "%s" names no transport that is tuned', named[:60])
    elif named in backends and word("deepep", "backend") in ("", "auto"):
        implied["deepep"] = {"backend": backends[named]}
    return implied
