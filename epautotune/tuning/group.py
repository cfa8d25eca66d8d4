"""Who tunes with whom: the ranks of all expert-parallel groups with one workload form a tuning group with one lead."""

import dataclasses
import enum
import socket
import weakref
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from epautotune.cluster.channel import Channel
from epautotune.cluster.hardware import device_of, driver_version, gpu_id, gpu_of, transport_variables
from epautotune.cluster.job import agree_on_degree, expert_group
from epautotune.cluster.placement import node_name, nvlink_domain, sharing_gpus
from epautotune.config.schema import Config, target_of
from epautotune.config.values import ROUTINGS
from epautotune.errors import InputError
from epautotune.log import ensure_visible
from epautotune.results.fit import with_baseline
from epautotune.results.format import Environment
from epautotune.space.settings import OPS, Pair
from epautotune.space.target import Gpu, Options, Placement, Target, check_shape
from epautotune.transports.installed import find_deep_ep
from epautotune.transports.protocol import Backend, synchronize
from epautotune.transports.registry import choose_transport, transport_named
from epautotune.workers.pool import Budget, WorkerPool, open_pool
from epautotune.workers.worker import Assignment

MEASURING_GROUPS = 2  # the second tells a bad node from a bad setting, and more would only load the store
_LOCAL_KEYS = {"name", "result", "baseline", "save_to", "cache_dir", "autotune_verbose"}  # only the lead's matter


class _Group(enum.Enum):
    FROM_CONFIG = enum.auto()


FROM_CONFIG = _Group.FROM_CONFIG
GroupSource = dist.ProcessGroup | _Group | None


@dataclass(frozen=True)
class TuningGroup:
    channel: Channel
    target: Target
    environment: Environment
    process_group: dist.ProcessGroup | None  # this rank's expert-parallel group; None in a single process
    device: torch.device
    nodes: dict[int, str]  # on the lead: the nodes of the ranks that measure, by global rank, in the pool's order
    ranks_per_host: list[int]  # of one expert-parallel group
    first: bool  # of the job's tuning groups
    measures: bool = True  # this rank takes part in the trials
    routing: np.ndarray | None = None  # this rank's topk_idx in a real call, which replaces the config's routing
    baseline_source: Literal["config", "framework"] = "config"  # of the target's baseline, if it has one
    buffer: weakref.ref[Any] | None = None  # the framework's, which it must stay free to drop

    def open_pool(
        self, config: Config, budget_s: float | None = None, checking: bool = False, lent: Backend | None = None
    ) -> AbstractContextManager[WorkerPool]:
        """Open a pool of the ranks that measure, or for `checking` one of all ranks, which times nothing."""
        rank = self.process_group.rank() if self.process_group else 0
        assignment = Assignment(self.target, config, self.device, rank, not checking, self.routing)
        one_node = len(set(self.nodes.values())) == 1
        members = self.channel.members if checking or not self.channel.leads else list(self.nodes)
        channel = self.channel.among(members, idle=checking and self.channel.crowded)
        return open_pool(channel, assignment, self.process_group, one_node, Budget(budget_s), lent)


class RankInfo(NamedTuple):
    group: list[int]
    workload: dict[str, Any]
    agreed: dict[str, Any]  # what must be the same throughout a tuning group, by its name in messages
    gpu: tuple[str, int]
    gpu_id: str
    host: str
    node: str
    domain: str | None = None  # NVLink's
    transport: tuple[str, Options, dict[str, int]] = ("", {}, {})  # its release, stated options and facts


class _Plan(NamedTuple):
    """What one rank is told. Only a lead's grows with the job."""

    members: list[int]  # the lead alone, except on the lead
    nodes: list[tuple[int, str]]  # of the ranks that measure; empty, except on the lead
    gpu: tuple[str, int]  # the one with the fewest SMs
    ranks_per_host: list[int]
    first: bool
    measures: bool
    options: Options  # that follow from where its groups are


def join_group(
    channel: Channel, config: Config, ep_group: GroupSource, device: torch.device | None, capacity: int = 0
) -> TuningGroup | None:
    """Join this rank's tuning group. A `device` that is given has no CUDA context yet, and gets none here."""
    ensure_visible()
    if device is None and torch.cuda.is_initialized():
        # A kernel that is still waiting for a peer would take turns on the GPU with the child's.
        synchronize(torch.device("cuda", torch.cuda.current_device()))
    alone = len(channel.members) == 1
    agree_on_degree(channel, config if isinstance(ep_group, _Group) else None)  # making groups is collective
    if isinstance(ep_group, _Group):
        ep_group = None if alone else expert_group(config)
    elif not isinstance(ep_group, dist.ProcessGroup):
        if ep_group not in (None, dist.GroupMember.NON_GROUP_MEMBER):
            raise InputError(f"ep_group is a {type(ep_group).__name__}. Pass a process group, as from get_group().")
        ep_group = None
    device = device or device_of(ep_group, config.deepep.share_gpu)
    group = form_group(channel, config, ep_group, device, alone or ep_group is not None)
    channel.silence_s += config.deepep.startup_timeout_s  # building a buffer holds the GIL, and so the heartbeat
    if group and capacity:
        group = dataclasses.replace(group, target=dataclasses.replace(group.target, token_capacity=capacity))
    return group and agree_on_baseline(group, config)


def agree_on_baseline(group: TuningGroup, config: Config) -> TuningGroup:
    """Give the group's target its baseline. Collective over the group."""
    target = group.target
    if config.deepep.baseline:
        stated = with_baseline(target, config).baseline if group.channel.leads else None
        knobs = group.channel.broadcast(stated and [setting.knobs for setting in stated])
        pair = Pair(*(target.transport.setting(op, **values) for op, values in zip(OPS, knobs, strict=True)))
        target = dataclasses.replace(target, baseline=pair)
    return dataclasses.replace(group, target=with_baseline(target, config))


def form_group(
    channel: Channel,
    config: Config,
    group: dist.ProcessGroup | None,
    device: torch.device,
    has_experts: bool = True,
    everyone: bool = False,
) -> TuningGroup | None:
    """Sort the channel's members into tuning groups, and return this rank's. Raises on all unless each one agrees.

    A few expert-parallel groups of each will measure, or with `everyone` all of them.
    """
    ranks = dist.get_process_group_ranks(group) if group else [0]
    target = _target(config, len(ranks), device) if has_experts else None
    environment = describe_environment(target, device, config) if target else None
    infos = channel.gather(target and environment and _rank_info(config, target, environment, ranks, device))
    present = {rank: RankInfo(*info) for rank, info in zip(channel.members, infos, strict=False) if info}
    told = channel.scatter(_plan(present, everyone) if channel.leads else {})
    if target is None or environment is None:
        channel.idle = True
        return None
    plan = _Plan(*told)
    nodes = len(plan.ranks_per_host) if target.transport.plain else target.num_nodes
    options = {**target.options, **plan.options}
    gpu = Gpu(*plan.gpu, target.gpu.capability)
    target = dataclasses.replace(target, gpu=gpu, num_nodes=nodes, options=options)
    environment = environment.model_copy(update={"gpu": plan.gpu[0], "gpu_sms": plan.gpu[1], "num_nodes": nodes})
    part = channel.among(plan.members, idle=not plan.measures)
    if not plan.measures:  # the lead may hold the GIL for long, and those that measure with it will miss it sooner
        part.silence_s += config.deepep.startup_timeout_s
    return TuningGroup(
        part, target, environment, group, device, dict(plan.nodes), plan.ranks_per_host, plan.first, plan.measures
    )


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
        epautotune=metadata.version("epautotune"),
        variables=transport_variables(),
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
        "DeepEP's variables": target.transport.variables(),
        "torch version": environment.torch,
        "epautotune version": environment.epautotune,
        "whether [deepep] result is set": config.deepep.result is not None,
        "whether [deepep] baseline is set": config.deepep.baseline is not None,
        **{f"[deepep.search] {key}": value for key, value in settings.pop("search").items()},
        **{f"[deepep] {key}": value for key, value in settings.items()},
    }
    gpu, own_gpu = (target.gpu.name, target.gpu.num_sms), "" if config.deepep.share_gpu else gpu_id(device)
    where = socket.gethostname(), node_name(), nvlink_domain(own_gpu)
    transport = target.release, target.transport.stated_options(config.deepep), dict(target.facts)
    return RankInfo(ranks, dataclasses.asdict(target.workload), agreed, gpu, own_gpu, *where, transport)


def _plan(infos: dict[int, RankInfo], everyone: bool) -> dict[int, _Plan]:
    if not infos:
        raise InputError("every rank passed ep_group=None to setup(). Ranks with MoE layers must pass their group.")
    alike: dict[str, tuple[list[list[int]], list[int], Options]] = {}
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
        first, placement = infos[ranks[0]], Placement(ranks, hosts, [infos[rank].domain for rank in ranks])
        options = transport_named(first.agreed["back end"]).options_on(placement, *first.transport)
        per_host = list(Counter(hosts).values())
        alike.setdefault(repr((first.workload, per_host)), ([], per_host, options))[0].append(ranks)
    plans: dict[int, _Plan] = {}
    for groups, per_host, options in alike.values():
        members = [rank for ranks in groups for rank in ranks]
        _check_agreement(infos, members, "agreed")
        gpu = min((infos[rank].gpu for rank in members), key=lambda gpu: gpu[1])
        nodes = {rank: infos[rank].node for rank in (members if everyone else _measuring(infos, groups))}
        plan = _Plan(members[:1], [], gpu, per_host, not plans, True, options)
        plans |= {rank: plan._replace(measures=rank in nodes) for rank in members}
        plans[members[0]] = plan._replace(members=members, nodes=list(nodes.items()))
    return plans


def _measuring(infos: dict[int, RankInfo], groups: list[list[int]]) -> list[int]:
    """Choose the ranks that measure: the lead's group, then those with the fewest ranks on nodes already chosen."""
    chosen, others = list(groups[0]), groups[1:]
    for _ in groups[1:MEASURING_GROUPS]:
        taken = {infos[rank].node for rank in chosen}
        shared = [sum(infos[rank].node in taken for rank in ranks) for ranks in others]
        chosen += others.pop(shared.index(min(shared)))
    return chosen


def _check_agreement(infos: dict[int, RankInfo], ranks: list[int], part: str) -> None:
    first = infos[ranks[0]]
    for rank in ranks[1:]:
        for name, value in getattr(first, part).items():
            if (theirs := getattr(infos[rank], part).get(name)) != value:
                raise InputError(
                    f"ranks disagree on {name}: rank {ranks[0]} ({first.node}) has {value!r}, and rank {rank} "
                    f"({infos[rank].node}) has {theirs!r}. Give all ranks the same config and installation."
                )
