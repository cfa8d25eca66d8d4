"""From a framework's buffer and dispatch to what is tuned: a config, a routing, and room for the candidates."""

import contextlib
import dataclasses
import json
import weakref
from typing import Any

import numpy as np
import torch

from epautotune.cluster.channel import Channel
from epautotune.cluster.hardware import gpu_of, total_bytes
from epautotune.config.schema import Config, Model, target_of
from epautotune.errors import InputError
from epautotune.files import MB, write_atomically
from epautotune.log import logger
from epautotune.results.cache import Cache
from epautotune.results.fit import with_baseline
from epautotune.results.format import FORMAT
from epautotune.search.problem import build_space
from epautotune.space.settings import Pair
from epautotune.space.target import Target
from epautotune.transports.patch import BufferInfo, Dispatch, Patch
from epautotune.tuning.group import TuningGroup, agree_on_baseline, form_group

_ROOM_SHARE = 0.0125  # of a GPU's memory, for the buffer that serves all candidates
_ROW_STEP = 256


def agree_on_shape(
    channel: Channel, switch: Config, patch: Patch, buffer: Any, call: Dispatch, own: Pair | None, num_tokens: int
) -> tuple[Config, TuningGroup]:
    """Return the config and the group that all ranks tune for. The job's own settings are their baseline."""
    info, stated = patch.info(buffer, call.hidden), switch.deepep
    if call.routing_map is not None:
        call = _with_ids(call, call.routing_map, channel)
    # A formula may read each host's link rates, so the ranks' own settings can differ.
    replaceable = states_baseline(switch) and own in (None, patch.default(buffer, call))
    offers = channel.all_gather([num_tokens, call.capacity, own.num_sms if own else 0, not replaceable])
    num_tokens, capacity, own_sms, keeps_own = map(max, zip(*offers, strict=True))
    if keeps_own and own is None:
        raise InputError(
            "the framework made its settings before epautotune was switched on, so they cannot be read. "
            "Switch it on earlier, or name them in [deepep] baseline"
        )
    own = own.at(own_sms) if own and info.transport.shares_sms else own
    own = own if keeps_own else None
    num_tokens = stated.num_tokens or max(num_tokens, 1)
    serving = torch.is_inference_mode_enabled() and "mode" not in stated.model_fields_set
    config = _config_for(
        *(switch, info, call.num_experts, call.top_k, call.device),
        num_tokens=min(num_tokens, capacity or num_tokens),
        max_tokens=capacity or None,
        fp8=call.fp8,
        mode="inference" if serving else stated.mode,
    )
    group = form_group(channel, config, buffer.group, call.device)
    assert group is not None
    channel.silence_s += stated.startup_timeout_s
    target = dataclasses.replace(group.target, baseline=own, room=patch.room(buffer), calls=info.calls)
    routing = None if "routing" in stated.search.model_fields_set else _routing_of(call, target.workload.num_tokens)
    group = dataclasses.replace(group, target=target, routing=routing, buffer=weakref.ref(buffer))
    group = dataclasses.replace(group, baseline_source="framework") if own else group
    group = agree_on_baseline(group, config.with_deepep(baseline=None) if own else config)
    if own is None:
        patch.check_room(buffer, call.hidden, group.target.untuned(config.deepep))
    return _fitting_the_room(_fitting_the_baseline(config, switch, group.target), group.target), group


def _config_for(
    switch: Config, info: BufferInfo, num_experts: int, top_k: int, device: torch.device, **deepep: object
) -> Config:
    """Make the config that a user would have written for this shape."""
    search = switch.deepep.search
    if search.max_buffer_mb is None and device.type == "cuda":
        search = search.model_copy(update={"max_buffer_mb": float(int(_ROOM_SHARE * total_bytes(device) / MB))})
    model = Model(dim=info.hidden, num_experts=num_experts, top_k=top_k, moe_inter_dim=switch.model.moe_inter_dim)
    config = Config(model=model, deepep=switch.deepep, origin=switch.origin)
    return config.with_deepep(backend=info.transport.name, isolate=True, search=search, **info.options, **deepep)


def states_baseline(switch: Config) -> bool:
    stated = switch.deepep
    return bool(stated.baseline or stated.num_sms or stated.nvl_buffer_size or stated.rdma_buffer_size)


def _with_ids(call: Dispatch, routing_map: torch.Tensor, channel: Channel) -> Dispatch:
    """Turn a map into ids. Top-k is the most experts that a token of the group has, and the others get -1."""
    routing_map = routing_map.cpu()
    top_k = max(1, *channel.all_gather(max(routing_map.sum(1).tolist(), default=0)))
    chosen, ids = routing_map.byte().topk(top_k)
    return call._replace(top_k=top_k, topk_idx=ids.masked_fill(chosen == 0, -1))


def _routing_of(call: Dispatch, num_tokens: int) -> np.ndarray | None:
    """Return the call's own routing at the tuned size, unless it has none that a top-k router could give."""
    if call.topk_idx is None or not len(call.topk_idx):
        return None
    ids = call.topk_idx.detach().cpu().numpy().astype(np.int64)
    ordered = np.sort(ids)
    repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any()
    usable = not repeats and ids.min() >= -1 and 0 <= ids.max() < call.num_experts
    return np.resize(ids, (num_tokens, call.top_k)) if usable else None


def room_for(switch: Config, info: BufferInfo, release: str, device: torch.device) -> list[Pair]:
    """List the candidates' extremes for a buffer that is being built, when only its ranks and its width are known."""
    for hidden in (info.hidden, info.hidden // _ROW_STEP * _ROW_STEP):  # a width that is only a bound may be illegal
        with contextlib.suppress(InputError):  # which the first dispatch reports
            return _extremes(switch, info._replace(hidden=hidden or info.hidden), release, device)
    return []


def _extremes(switch: Config, info: BufferInfo, release: str, device: torch.device) -> list[Pair]:
    config = _config_for(switch, info, info.num_ranks, 1, device, num_tokens=1)
    target = target_of(config, info.transport, release, gpu_of(device), info.num_ranks, info.num_nodes)
    target = with_baseline(target, config)
    if not config.deepep.autotune:
        return [target.untuned(config.deepep)]
    space = build_space(target, _fitting_the_baseline(config, switch, target))
    settings = [setting for candidates in space.candidates.values() for setting in candidates]
    largest = {max(settings, key=lambda setting: target.size([setting])[part]) for part in range(len(space.size))}
    return [Pair(setting._replace(op="dispatch"), setting._replace(op="combine")) for setting in sorted(largest)]


def _fitting_the_baseline(config: Config, switch: Config, target: Target) -> Config:
    """Raise our own limit on the buffer to what the job takes anyway."""
    limit_mb, needed = config.deepep.search.max_buffer_mb, target.size(target.untuned(config.deepep)).total_bytes
    if switch.deepep.search.max_buffer_mb or not limit_mb or limit_mb * MB >= needed or target.transport.fixed_bytes:
        return config
    return _limited(config, needed)


def _fitting_the_room(config: Config, target: Target) -> Config:
    """Lower the limit to a buffer that is too small for some candidates, so that its winners get a key of their own."""
    assert target.room is not None
    if target.transport.fixed_bytes or not config.deepep.autotune:
        return config
    wanted, room = build_space(dataclasses.replace(target, room=None), config).size, target.room
    enough = wanted.nvl_bytes <= room.nvl_bytes and wanted.rdma_bytes <= room.rdma_bytes
    least = target.size(target.untuned(config.deepep)).total_bytes
    return config if enough else _limited(config, max(min(wanted.total_bytes, room.total_bytes), least))


def _limited(config: Config, num_bytes: int) -> Config:
    return config.with_deepep(search=config.deepep.search.model_copy(update={"max_buffer_mb": num_bytes / MB}))


def offer_config(config: Config, group: TuningGroup, cache: Cache) -> None:
    """Write a config with which `tune` fills this shape's cache entry, on GPUs that hold no model."""
    import tomli_w

    target, path = group.target, cache.entry_path.parents[1] / "configs" / f"{cache.entry_path.stem}.toml"
    knobs = {setting.op: target.transport.knobs_of(setting) for setting in target.untuned(config.deepep)}
    config = config.with_deepep(baseline=path.with_suffix(".json").absolute(), save_to=None)
    tables = config.model_dump(mode="json", include={"model", "deepep"}, exclude_defaults=True, exclude_none=True)
    tables["deepep"].get("search", {}).pop("budget_s", None)
    try:
        write_atomically(
            path.with_suffix(".json"), json.dumps({"format": FORMAT, "backend": target.transport.name, **knobs})
        )
        write_atomically(
            path, tomli_w.dumps(tables | {"parallelism": {"expert_parallel_degree": target.workload.num_ranks}})
        )
    except OSError as error:
        logger.warning("%s cannot be written (%s). Set [deepep] cache_dir to a writable folder", path, error.strerror)
    else:
        logger.warning("to tune apart from the job, run `epautotune tune %s` on these nodes. It fills the cache", path)
