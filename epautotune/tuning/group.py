"""Who tunes with whom: the ranks of all groups that have the same workload form a cohort with one lead."""

import dataclasses
import socket
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from epautotune import __version__
from epautotune.cluster.channel import Channel
from epautotune.cluster.hardware import driver_version, gpu_id, gpu_of
from epautotune.cluster.placement import check_v1_placement, node_name
from epautotune.config.schema import Config
from epautotune.config.values import ROUTINGS
from epautotune.config.workload import workload_of
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.results.format import Environment
from epautotune.space.shapes import check_shape
from epautotune.space.target import Gpu, Target
from epautotune.transports.installed import Installed, choose_backend

Card = dict[str, Any]

_LOCAL_KEYS = {"result", "save_to", "cache_dir", "autotune_verbose"}  # only the lead's matter


@dataclass(frozen=True)
class Cohort:
    channel: Channel
    target: Target
    environment: Environment
    group: dist.ProcessGroup | None  # None in a single process
    device: torch.device
    nodes: dict[int, str]  # every member's node, by global rank
    ranks_per_host: list[int]  # of one group
    first: bool  # of the job's cohorts


def form_cohort(
    channel: Channel, config: Config, group: dist.ProcessGroup | None, device: torch.device, has_experts: bool
) -> Cohort | None:
    """Collective over the job. Raises on all ranks unless each cohort agrees on back end, build and settings."""
    target, card = _introduce(config, group, device) if has_experts else (None, None)
    cards = channel.gather(card)
    plans = channel.broadcast(_plan(cards) if channel.leads else None)
    if target is None or card is None:
        return None
    plan = next(plan for plan in plans if channel.rank in plan["members"])
    nodes = len(plan["ranks_per_host"]) if target.backend == "torch" else target.num_nodes
    target = dataclasses.replace(target, gpu=Gpu(*plan["gpu"]), num_nodes=nodes)
    environment = Environment(
        gpu=target.gpu.name,
        gpu_sms=target.gpu.num_sms,
        num_nodes=target.num_nodes,
        device=device.type,
        release=target.release,
        build=card["agreed"]["DeepEP build"],
        torch=torch.__version__,
        cuda=torch.version.cuda or "",
        driver=driver_version(device),
        epautotune=__version__,
        shared_gpu=config.deepep.share_gpu or None,
    )
    members = dict(zip(plan["members"], plan["nodes"], strict=True))
    part = channel.among(plan["members"])
    return Cohort(part, target, environment, group, device, members, plan["ranks_per_host"], plan is plans[0])


def _introduce(config: Config, group: dist.ProcessGroup | None, device: torch.device) -> tuple[Target, Card]:
    ranks = dist.get_process_group_ranks(group) if group else [0]
    backend, installed = choose_backend(config.deepep.backend, device.type == "cuda", len(ranks))
    workload = workload_of(config, len(ranks), backend)
    if device.type == "cuda" and not config.training.mixed_precision_param:
        workload = dataclasses.replace(workload, dtype="bfloat16")
    target = Target(backend, installed.release if installed else "", gpu_of(device), workload)
    check_shape(target, config.origin)
    if config.deepep.share_gpu and (backend, len(ranks)) != ("deepep-v1", 2):
        raise InputError(
            f"{config.origin}: [deepep] share_gpu is for two ranks of DeepEP V1, and this group has {len(ranks)} of "
            f'{backend}. Remove it, or set backend = "deepep-v1" and [parallelism] expert_parallel_degree = 2.'
        )
    if installed:
        target = _with_installed(target, installed, device, config.deepep.share_gpu)
    settings = config.deepep.model_dump(mode="json", exclude=_LOCAL_KEYS)
    routing = config.deepep.search.routing
    settings["search"]["routing"] = routing if routing in ROUTINGS else "a recording"
    agreed = {
        "back end": backend,
        "device type": device.type,
        "DeepEP build": installed.build if installed else "",
        "torch version": torch.__version__,
        "epautotune version": __version__,
        "whether [deepep] result is set": config.deepep.result is not None,
        **{f"[deepep.search] {key}": value for key, value in settings.pop("search").items()},
        **{f"[deepep] {key}": value for key, value in settings.items()},
    }
    return target, {
        "group": ranks,
        "workload": dataclasses.asdict(target.workload),
        "agreed": agreed,
        "gpu": dataclasses.astuple(target.gpu),
        "gpu_id": "" if config.deepep.share_gpu else gpu_id(device),
        "host": socket.gethostname(),
        "node": node_name(),
    }


def _with_installed(target: Target, installed: Installed, device: torch.device, share_gpu: bool) -> Target:
    if installed.compiled and device.type != "cuda":
        raise InputError(
            "DeepEP runs on GPUs, but the expert-parallel group has no NCCL back end or this rank sees no GPU. "
            'Use an NCCL group, or set [deepep] backend = "torch".'
        )
    if target.backend != "deepep-v1":
        return target
    if device.type == "cuda" and torch.cuda.device_count() == 1 and not share_gpu:
        logger.warning(
            "this rank sees one GPU, but DeepEP V1 maps the memory of its peers' GPUs. If its Buffer cannot be built, "
            "let every rank see all GPUs of its node: with srun, use --gpus-per-node and not --gpus-per-task"
        )
    return dataclasses.replace(target, nvl_buffer=installed.default_nvl_buffer(target.workload.num_ranks))


def _plan(cards: list[Card | None]) -> list[dict[str, Any]]:
    present = {rank: card for rank, card in enumerate(cards) if card}
    if not present:
        raise InputError("every rank passed ep_group=None to setup(). Ranks with MoE layers must pass their group.")
    _check_gpus(present)
    cohorts: dict[str, list[int]] = {}
    for ranks in dict.fromkeys(tuple(card["group"]) for card in present.values()):
        for rank in ranks:
            if rank not in present or tuple(present[rank]["group"]) != ranks:
                raise InputError(f"rank {rank} belongs to the group {list(ranks)}, but did not pass it to setup().")
        _check_agreement(present, list(ranks), "workload")
        hosts = [present[rank]["host"] for rank in ranks]
        if present[ranks[0]]["agreed"]["back end"] == "deepep-v1":
            check_v1_placement(ranks, hosts)
        cohorts.setdefault(repr((present[ranks[0]]["workload"], list(Counter(hosts).values()))), []).extend(ranks)
    for members in cohorts.values():
        _check_agreement(present, members, "agreed")
    return [
        {
            "members": members,
            "nodes": [present[rank]["node"] for rank in members],
            "gpu": min((present[rank]["gpu"] for rank in members), key=lambda gpu: gpu[1]),
            "ranks_per_host": list(Counter(present[rank]["host"] for rank in present[members[0]]["group"]).values()),
        }
        for members in cohorts.values()
    ]


def _check_gpus(cards: dict[int, Card]) -> None:
    owners: dict[str, int] = {}
    for rank, card in cards.items():
        if card["gpu_id"] and (other := owners.setdefault(card["gpu_id"], rank)) != rank and other in card["group"]:
            raise InputError(
                f"ranks {other} and {rank} use the same GPU on {card['node']}. "
                "Call torch.cuda.set_device(local_rank) before setup(), and start at most one rank a GPU."
            )


def _check_agreement(cards: dict[int, Card], ranks: list[int], part: str) -> None:
    first = cards[ranks[0]]
    for rank in ranks[1:]:
        for name, value in first[part].items():
            if (theirs := cards[rank][part].get(name)) != value:
                raise InputError(
                    f"ranks disagree on {name}: rank {ranks[0]} ({first['node']}) has {value!r}, and rank {rank} "
                    f"({cards[rank]['node']}) has {theirs!r}. Give all ranks the same config and installation."
                )
