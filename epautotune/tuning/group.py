"""Who tunes with whom: the ranks of all expert-parallel groups with one workload form a tuning group with one lead."""

import dataclasses
import socket
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from epautotune import __version__
from epautotune.cluster.channel import Channel
from epautotune.cluster.hardware import driver_version, gpu_id, gpu_of
from epautotune.cluster.placement import check_placement, node_name, sharing_gpus
from epautotune.config.schema import Config
from epautotune.config.values import ROUTINGS
from epautotune.config.workload import target_of
from epautotune.errors import InputError
from epautotune.results.format import Environment
from epautotune.space.rules import check_shape
from epautotune.space.target import Gpu, Target
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.registry import choose_transport, transport_named
from epautotune.workers.budget import Budget
from epautotune.workers.pool import WorkerPool, open_pool
from epautotune.workers.worker import Assignment

_LOCAL_KEYS = {"result", "baseline", "save_to", "cache_dir", "autotune_verbose"}  # only the lead's matter


@dataclass(frozen=True)
class TuningGroup:
    channel: Channel
    target: Target
    environment: Environment
    process_group: dist.ProcessGroup | None  # this rank's expert-parallel group; None in a single process
    device: torch.device
    nodes: dict[int, str]  # every member's node, by global rank
    ranks_per_host: list[int]  # of one expert-parallel group
    first: bool  # of the job's tuning groups
    measures: bool = True  # this rank takes part in the trials

    def open_pool(
        self, config: Config, budget_s: float | None = None, checking: bool = False
    ) -> AbstractContextManager[WorkerPool]:
        """Open a pool of the ranks that measure, or for `checking` one of all ranks, which times nothing."""
        assignment = Assignment(
            self.target, config, self.device, self.process_group.rank() if self.process_group else 0, not checking
        )
        one_node = len(set(self.nodes.values())) == 1
        return open_pool(self.channel, assignment, self.process_group, one_node, Budget(budget_s))


class RankInfo(NamedTuple):
    group: list[int]
    workload: dict[str, Any]
    agreed: dict[str, Any]  # what must be the same throughout a tuning group, by its name in messages
    gpu: tuple[str, int]
    gpu_id: str
    host: str
    node: str


class _Plan(NamedTuple):
    members: list[int]
    nodes: list[str]
    gpu: tuple[str, int]  # the one with the fewest SMs
    ranks_per_host: list[int]


def form_group(
    channel: Channel, config: Config, group: dist.ProcessGroup | None, device: torch.device, has_experts: bool = True
) -> TuningGroup | None:
    """Sort the channel's members into tuning groups, and return this rank's. Raises on all unless each one agrees."""
    ranks = dist.get_process_group_ranks(group) if group else [0]
    target = _target(config, len(ranks), device) if has_experts else None
    environment = describe_environment(target, device, config) if target else None
    infos = channel.gather(target and environment and _rank_info(config, target, environment, ranks, device))
    present = {rank: RankInfo(*info) for rank, info in zip(channel.members, infos, strict=False) if info}
    plans = [_Plan(*plan) for plan in channel.broadcast(_plan(present) if channel.leads else None)]
    if target is None or environment is None:
        return None
    plan = next(plan for plan in plans if channel.rank in plan.members)
    nodes = len(plan.ranks_per_host) if target.transport.plain else target.num_nodes
    target = dataclasses.replace(target, gpu=Gpu(*plan.gpu), num_nodes=nodes)
    environment = environment.model_copy(update={"gpu": plan.gpu[0], "gpu_sms": plan.gpu[1], "num_nodes": nodes})
    members, part = dict(zip(plan.members, plan.nodes, strict=True)), channel.among(plan.members)
    return TuningGroup(part, target, environment, group, device, members, plan.ranks_per_host, plan is plans[0])


def describe_environment(target: Target, device: torch.device, config: Config) -> Environment:
    return Environment(
        gpu=target.gpu.name,
        gpu_sms=target.gpu.num_sms,
        num_nodes=target.num_nodes,
        device=device.type,
        release=target.release,
        build=find_deep_ep(target.transport.name).build if target.release else "",
        torch=torch.__version__,
        cuda=torch.version.cuda or "",
        driver=driver_version(device),
        epautotune=__version__,
        shared_gpu=config.deepep.share_gpu or None,
    )


def _target(config: Config, num_ranks: int, device: torch.device) -> Target:
    on_gpu, share_gpu = device.type == "cuda", config.deepep.share_gpu
    transport, release = choose_transport(config.deepep.backend, on_gpu, num_ranks)
    target = target_of(config, transport, release, gpu_of(device), num_ranks)
    if on_gpu and not config.training.mixed_precision_param:
        target = dataclasses.replace(target, workload=dataclasses.replace(target.workload, dtype="bfloat16"))
    check_shape(target, config.origin)
    if share_gpu and (problem := transport.sharing_problem(num_ranks)):
        raise InputError(f"{config.origin}: {problem}")
    if not release:
        return target
    installed = find_deep_ep(transport.name)
    if installed.compiled and not on_gpu:
        raise InputError(
            "DeepEP runs on GPUs, but the expert-parallel group has no NCCL back end or this rank sees no GPU. "
            'Use an NCCL group, or set [deepep] backend = "torch".'
        )
    visible_gpus = torch.cuda.device_count() if on_gpu and not share_gpu else 0
    return dataclasses.replace(target, facts=transport.facts(target, installed, visible_gpus))


def _rank_info(
    config: Config, target: Target, environment: Environment, ranks: list[int], device: torch.device
) -> RankInfo:
    settings = config.deepep.model_dump(mode="json", exclude=_LOCAL_KEYS)
    if settings["search"]["routing"] not in ROUTINGS:
        settings["search"]["routing"] = "a recording"
    agreed = {
        "back end": target.transport.name,
        "device type": device.type,
        "DeepEP build": environment.build,
        "torch version": environment.torch,
        "epautotune version": environment.epautotune,
        "whether [deepep] result is set": config.deepep.result is not None,
        "whether [deepep] baseline is set": config.deepep.baseline is not None,
        **{f"[deepep.search] {key}": value for key, value in settings.pop("search").items()},
        **{f"[deepep] {key}": value for key, value in settings.items()},
    }
    gpu, own_gpu = (target.gpu.name, target.gpu.num_sms), "" if config.deepep.share_gpu else gpu_id(device)
    return RankInfo(ranks, dataclasses.asdict(target.workload), agreed, gpu, own_gpu, socket.gethostname(), node_name())


def _plan(infos: dict[int, RankInfo]) -> list[_Plan]:
    if not infos:
        raise InputError("every rank passed ep_group=None to setup(). Ranks with MoE layers must pass their group.")
    alike: dict[str, tuple[list[int], list[int]]] = {}
    for ranks in map(list, dict.fromkeys(tuple(info.group) for info in infos.values())):
        if absent := [rank for rank in ranks if rank not in infos or list(infos[rank].group) != ranks]:
            raise InputError(f"rank {absent[0]} belongs to the group {ranks}, but did not pass it to setup().")
        if sharing := sharing_gpus({rank: infos[rank].gpu_id for rank in ranks}):
            raise InputError(
                f"ranks {sharing[0]} and {sharing[1]} use the same GPU on {infos[sharing[0]].node}. "
                "Call torch.cuda.set_device(local_rank) before setup(), and start at most one rank a GPU."
            )
        _check_agreement(infos, ranks, "workload")
        hosts = [infos[rank].host for rank in ranks]
        check_placement(transport_named(infos[ranks[0]].agreed["back end"]), ranks, hosts)
        per_host = list(Counter(hosts).values())
        alike.setdefault(repr((infos[ranks[0]].workload, per_host)), ([], per_host))[0].extend(ranks)
    plans = []
    for members, per_host in alike.values():
        _check_agreement(infos, members, "agreed")
        gpu = min((infos[rank].gpu for rank in members), key=lambda gpu: gpu[1])
        plans.append(_Plan(members, [infos[rank].node for rank in members], gpu, per_host))
    return plans


def _check_agreement(infos: dict[int, RankInfo], ranks: list[int], part: str) -> None:
    first = infos[ranks[0]]
    for rank in ranks[1:]:
        for name, value in getattr(first, part).items():
            if (theirs := getattr(infos[rank], part).get(name)) != value:
                raise InputError(
                    f"ranks disagree on {name}: rank {ranks[0]} ({first.node}) has {value!r}, and rank {rank} "
                    f"({infos[rank].node}) has {theirs!r}. Give all ranks the same config and installation."
                )
