"""What other tools' files say of a model: a Hugging Face config.json, and a torchtitan 0.2 TOML with its flavors."""

import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from epautotune.config.values import parse_json, show, spelling
from epautotune.errors import InputError
from epautotune.files import read_text
from epautotune.log import logger
from epautotune.transports.registry import TRANSPORTS

MAX_HF_CONFIG_MB = 32  # quantised checkpoints list every layer, which takes a few MB
_MAX_LAYERS = 10_000

# Our key: the names that model families give it. The file's own `top_k` is a sampling setting, not the router's.
_NAMES = {
    # A latent MoE sends the narrower width.
    "dim": "moe_latent_size routed_expert_hidden_size hidden_size d_model n_embd dim",
    "num_experts": "n_routed_experts num_experts num_local_experts moe_num_experts num_routed_experts num_moe_experts "
    "n_experts moe_num_primary_experts",
    "top_k": "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_k moe_topk moe_top_k "
    "moe_router_topk router_top_k n_activated_experts num_selected_experts moe_num_active_primary_experts",
    "num_expert_groups": "n_group num_expert_group num_expert_groups n_expert_groups moe_router_num_groups",
    "num_limited_groups": "topk_group num_limited_groups n_limited_groups num_expert_groups_per_tok "
    "moe_router_group_topk",
    "n_layers": "num_hidden_layers num_layers n_layers n_layer",
    "vocab_size": "vocab_size",
    "moe_inter_dim": "moe_intermediate_size expert_ffn_hidden_size moe_ffn_hidden_size moe_inter_dim expert_hidden_dim "
    "intermediate_size ffn_hidden_size",
    "num_shared_experts": "n_shared_experts num_shared_experts moe_num_shared_experts",
    "score_func": "scoring_func moe_router_activation_func score_func",
    "route_norm": "norm_topk_prob moe_renormalize route_norm",
    "route_scale": "routed_scaling_factor moe_router_scaling_factor route_scale",
}
HF_NAMES = {key: names.split() for key, names in _NAMES.items()}
_SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
_ZERO_EXPERTS = ("zero_expert_num", "num_zero_experts")
_TEXT_NESTS = ("text_config", "llm_config", "language_config", "thinker_config", "language_model_config", "decoder")
_MOE_NESTS = ("ffn_config", "moe_config", "moe")
_LAYER_NESTS = re.compile(r"(block|layer)s?_?(configs?|args|params|settings)?$")
_TRAFFIC_KEYS = ("num_experts", "top_k", "dim", "num_expert_groups", "num_limited_groups")  # which tuning depends on

# What a family's code does without its config.json saying so, by the start of `model_type`.
_BIASED_SIGMOID = {"score_func": "sigmoid", "route_norm": True, "load_balance_coeff": 1e-3}
_FAMILIES: dict[tuple[str, ...], dict[str, Any]] = {
    ("deepseek_v3", "deepseek_v4", "kimi", "glm", "nemotron_h", "minimax_m"): _BIASED_SIGMOID,
    ("mixtral", "qwen3_next", "qwen3_5", "qwen3_vl", "ernie4_5", "granitemoe"): {"route_norm": True},
    ("gpt_oss",): {"route_norm": True, "mlp_bias": True},
    ("dbrx",): {"route_norm": True},
    ("switch_transformers",): {"top_k": 1},
    ("nllb",): {"top_k": 2},
    ("llama4",): {"score_func": "sigmoid", "num_shared_experts": 1, "score_before_experts": True},
}


def hf_shape(path: Path, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Read the shape from a file or its folder, and remarks on what a shape cannot say.

    The file need not settle the keys in `given`, which are set elsewhere.
    """
    path = path / "config.json" if os.path.isdir(path) else path
    data = parse_json(read_text(path, MAX_HF_CONFIG_MB), str(path))
    if not isinstance(data, dict):
        raise InputError(f"{path}: is not a JSON object. Name the model's config.json.")
    # A multimodal file nests the language model, and may have another hidden_size on top.
    text = _one_kind_of_layer(_with_moe_keys(_flattened(data, _TEXT_NESTS)), given, path)
    found = {
        key: [(name, _plain(text[name])) for name in names if text.get(name) is not None]
        for key, names in HF_NAMES.items()
        if key not in given
    }
    model_type = _word(text, "model_type")
    shape = next((dict(implied) for starts, implied in _FAMILIES.items() if model_type.startswith(starts)), {})
    _check_shape(path, {key: values for key, values in found.items() if values or key not in shape})
    shape |= {key: values[0][1] for key, values in found.items() if values}

    ungrouped = _word(text, "topk_method") == "greedy" or _word(text, "use_grouped_topk") == "false"
    if shape.get("num_expert_groups") in (None, 0, 1) or ungrouped:
        shape.pop("num_expert_groups", None)
        shape.pop("num_limited_groups", None)
    if _word(shape, "score_func") not in ("", "softmax"):
        shape["score_func"] = "sigmoid"  # the nearest of ours to any score that rates each expert on its own
    width = shape.get("moe_inter_dim")
    if isinstance(width, list) and width:  # the text experts' width, then the image experts'
        width = shape["moe_inter_dim"] = width[0]
    shared_width = _first(text, _SHARED_WIDTHS)
    if isinstance(shared_width, int) and isinstance(width, int) and width > 0:
        shape["num_shared_experts"] = -(-shared_width // width)
    # The router may pick experts that no rank holds.
    skip = int(model_type.startswith("zaya") and _word(text, "zaya_use_mod") != "false")
    idle, real = _first(text, _ZERO_EXPERTS) or skip, _first(text, HF_NAMES["num_experts"])
    if not (isinstance(idle, int) and isinstance(real, int) and min(idle, real) > 0):
        return shape, []
    return shape, [
        f"{idle} of the router's {idle + real} slots ({idle / (idle + real):.0%}) are zero-compute experts, which send "
        "nothing, so the job sends less than tuning does. Use `epautotune run`, or set [deepep.search] routing"
    ]


def _word(keys: dict[str, Any], name: str) -> str:
    return spelling(str(keys.get(name, "")))


def _first(text: Mapping[str, Any], names: Iterable[str]) -> Any:
    return _plain(next((text[name] for name in names if text.get(name)), None))


def _flattened(block: Any, nests: Sequence[str]) -> dict[str, Any]:
    """Return the keys that a table sets. Those of the tables in it that `nests` names win, the first most of all."""
    pairs = block.items() if isinstance(block, dict) else ()
    keys = {spelling(key): value for key, value in pairs if value is not None}
    return {**ChainMap(*(_flattened(keys[name], nests) for name in nests if name in keys), keys)}


def _with_moe_keys(text: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of a nested MoE block, and settle the names whose meaning depends on their neighbours."""
    block = _flattened({name: text.get(name) for name in _MOE_NESTS}, _MOE_NESTS)
    unread = ("hidden_size", "model_type")  # DBRX's block has its own, which its model does not use
    text = text | {key: value for key, value in block.items() if key not in unread}
    if not _first(text, HF_NAMES["top_k"]):
        text["moe_top_k"] = block.get("top_k")
    # Beside an expert's inner width this is the width that is sent. Alone it is the inner width.
    has_inner = text.get("moe_intermediate_size") or _word(text, "model_type").startswith("muse_spark")
    meaning = "moe_latent_size" if has_inner else "moe_intermediate_size"
    return text | {meaning: text.get(meaning) or text.get("moe_hidden_size")}


def _one_kind_of_layer(text: dict[str, Any], given: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Where a file describes each layer, take the keys of the layers that `given` picks. They must send alike."""
    layers = _layers(text)
    for key in _TRAFFIC_KEYS:
        if key in given:
            layers = [one for one in layers if _first(one, HF_NAMES[key]) == _plain(given[key])] or layers
    for key in _TRAFFIC_KEYS:
        found = list(dict.fromkeys(show(_first(one, HF_NAMES[key])) for one in layers))
        if found[1:] and key not in given:
            raise InputError(
                f"{path}: its layers differ in {key}, which is {', '.join(found[:12])}. Set {key} under [model] to "
                "that of the layers to tune for, or use `epautotune run`, which tunes each shape that the job sends."
            )
    return dict(layers[0]) if layers else text


def _layers(text: dict[str, Any]) -> list[ChainMap[str, Any]]:
    """Return the keys that hold in each layer with experts, from a table for each layer or a list for each key."""
    traffic = [name for key in _TRAFFIC_KEYS for name in HF_NAMES[key]]
    lists = {name: text[name] for name in traffic if isinstance(text.get(name), list)}
    blocks: list[Any] = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=False)]
    for nest in (value for key, value in text.items() if _LAYER_NESTS.search(key)):
        if isinstance(nest, dict):  # by layer number. It lists the exceptions, so the model's own keys count too
            nest = [*nest.values(), {name: text.get(name) for name in traffic}]
        blocks += nest if isinstance(nest, list) else []
    layers = []
    for own in (_flattened(block, ("ffn", "mlp", *_MOE_NESTS)) for block in blocks[:_MAX_LAYERS]):
        stated = [names for names in HF_NAMES.values() if any(name in own for name in names)]
        layer = ChainMap(own, dict.fromkeys(name for names in stated for name in names), text)  # under any name
        routing = [names for names in (HF_NAMES["num_experts"], HF_NAMES["top_k"]) if names in stated]
        if routing and all(_first(layer, names) for names in routing):  # a dense layer has none, or 0
            layers.append(layer)
    return layers


def _plain(value: Any) -> Any:
    """Turn a whole number, however written, into an int, and a value repeated for each layer into one."""
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]
    whole = isinstance(value, str | float) and re.fullmatch(r"\s*(\d{1,18})(\.0)?\s*", str(value))
    return int(whole[1]) if whole else value


def _check_shape(path: Path, found: dict[str, list[tuple[str, Any]]]) -> None:
    if found.get("dim") == []:
        raise InputError(f"{path}: has no hidden_size. Name the model's config.json, or set dim under [model].")
    if "num_experts" in found and all(count in (0, 1) for _, count in found["num_experts"]):
        raise InputError(
            f"{path}: describes a dense model, which has no experts to send tokens to (none of "
            f"{', '.join(HF_NAMES['num_experts'][:4])} is above 1). Name an MoE model, or set num_experts and top_k "
            "under [model]."
        )
    if found.get("top_k") == []:
        raise InputError(f"{path}: has experts but no num_experts_per_tok. Set top_k under [model].")
    for key in ("num_experts", "top_k"):
        values = found.get(key, [])
        if any(value != values[0][1] for _, value in values):
            said = " and ".join(f"{name} = {show(value)}" for name, value in values)
            raise InputError(f"{path}: {said} disagree. Set {key} under [model].")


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
    return next(
        (dict(shape) for known, shape in flavors.items() if _plain_flavor(known) == _plain_flavor(flavor)), None
    )


def why_no_shape(name: str, flavor: str) -> str:
    """Give the cause and a remedy, for a name and flavor that `flavor_shape` does not know."""
    family = _family(name)
    if _DENSE.fullmatch(f"{family} {_plain_flavor(flavor)}"):
        return f"{name} {flavor} is a dense model, which has no experts to send tokens to. Name an MoE model"
    if family not in FLAVORS:
        return f'name = "{name}" is not a known torchtitan MoE model. Use one of {", ".join(FLAVORS)}'
    cause = f'flavor = "{flavor}" is not a known MoE flavor of {family}' if flavor else "flavor is missing"
    return f"{cause}. Use one of {', '.join(FLAVORS[family])}"


def _family(name: str) -> str:
    """Drop the name that an experiment puts first, as in simple_fsdp.deepseek_v3."""
    return spelling(name).rpartition(".")[2]


def _plain_flavor(flavor: str) -> str:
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
