"""DeepEP V1's knobs, defaults, sizes, rules, axes and exported forms.

Its `Config` cannot be read back, so the defaults and size hints are restated here. The rules name the settings and
shapes that raise, trap or hang.
"""

import functools
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.log import logger
from epautotune.space.settings import INT_MAX, OPS, BufferSize, Imported, Op, Pair, Setting, Stated, round_up
from epautotune.space.target import (
    NUM_SMS,
    NVLINK_DOMAIN,
    SM80,
    SM90,
    Axes,
    Breach,
    Knob,
    Options,
    Placement,
    Table,
    Target,
    Workload,
    sm_rules,
)
from epautotune.transports import deepep_limits as limits
from epautotune.transports.deepep_limits import OTHERWISE, DeepEPTransport
from epautotune.transports.installed import Installed, pristine

DEFAULT_SMS, DEFAULT_QPS, DEFAULT_RDMA_BUFFER = 20, 24, 128
EARLY_RELEASES = ("1.2.1", "hybrid")  # the Hybrid-EP branch left the main line just after the tag
CONFIG_DEFAULTS = {"num_sms": 20, "nvl_chunk": 6, "nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 256}
# What DeepEP's hints allow per slot beside the row itself: 128 top-k entries, 128 scales and source data.
_NVL_EXTRA_BYTES = 2056
_RDMA_EXTRA_BYTES = 2072
FABRIC = "use_fabric"
_OTHERWISE = 'or set [deepep] backend = "deepep-v2" or "torch".'
_UPGRADE = "Install DeepEP at commit 9249c25 or later, or its hybrid-ep branch"
_ONE_HOST = f"Make expert parallelism the innermost dimension on nodes of {NVLINK_DOMAIN} GPUs"
# DeepEP's own grids end at dispatch 32 and combine 16 on one node, which is where B200's optima lie.
_ONE_NODE: dict[Op, Axes] = {
    "dispatch": {"nvl_chunk": (*range(2, 33, 2), 40, 48, 64, 96, 128)},
    "combine": {"nvl_chunk": (*range(1, 17), 20, 24, 32, 48, 64)},
}
_RDMA_CHUNKS = (*range(4, 33, 4), 48, 64)
_ACROSS_NODES: dict[Op, Axes] = {
    "dispatch": {"nvl_chunk": (*range(4, 45, 4), 56, 72, 96), "rdma_chunk": _RDMA_CHUNKS},
    "combine": {"nvl_chunk": (*range(1, 9), 10, 12, 16, 24, 32), "rdma_chunk": _RDMA_CHUNKS},
}
_SMS_ONE_NODE = (8, 12, 16, 20, 24, 32, 40, 48, 56, 64, 72, 96, 112, 128)
_SMS_ACROSS_NODES = (8, 12, 16, 20, 24, 28, 32, 40, 48, 56)
CONFIG_KEYWORDS = {  # of `deep_ep.Config`, in its order
    "num_sms": "num_sms",
    "nvl_chunk": "num_max_nvl_chunked_send_tokens",
    "nvl_buffer": "num_max_nvl_chunked_recv_tokens",
    "rdma_chunk": "num_max_rdma_chunked_send_tokens",
    "rdma_buffer": "num_max_rdma_chunked_recv_tokens",
}
_PARTIAL = (
    "What the file leaves out has the defaults of deep_ep.Config: chunks of 6 and queues of 256 slots. "
    "These are not DeepEP's own settings for each rank count."
)


class _Row(NamedTuple):
    nvl_buffer: int
    dispatch: tuple[int, int]  # NVL chunk, RDMA chunk
    combine: tuple[int, int]


_ALL_RELEASES = {
    2: _Row(256, (24, 6), (10, 6)),
    4: _Row(256, (6, 6), (9, 6)),
    8: _Row(256, (6, 6), (4, 6)),
    16: _Row(288, (36, 20), (4, 12)),
    144: _Row(720, (32, 12), (2, 8)),
    160: _Row(720, (28, 12), (2, 8)),
}
# The tag also lists 24 ranks, but has no kernel for them.
_TAGGED = _ALL_RELEASES | {
    32: _Row(288, (32, 32), (1, 8)),
    64: _Row(288, (20, 28), (1, 20)),
    128: _Row(560, (20, 32), (1, 12)),
}
_LATER = _ALL_RELEASES | {
    **dict.fromkeys((24, 32, 48, 64), _Row(288, (32, 8), (1, 8))),
    96: _Row(480, (20, 12), (1, 8)),
    128: _Row(560, (20, 12), (1, 8)),
}


def defaults_of(release: str) -> dict[int, _Row]:
    """Return a release's defaults, by the rank counts that it has kernels for."""
    return _TAGGED if release in EARLY_RELEASES else _LATER


def rdma_slots(setting: Setting) -> int:
    """Round the RDMA queue up to whole chunks as DeepEP does, so that the chunk changes the size."""
    return round_up(setting.rdma_buffer, setting.rdma_chunk)


def nvl_hint(setting: Setting, hidden_bytes: int, num_ranks: int) -> int:
    """Work out `Config.get_nvl_buffer_size_hint`."""
    nodes = max(num_ranks // NVLINK_DOMAIN, 1)
    queues = setting.num_sms // 2 * min(num_ranks, NVLINK_DOMAIN)
    return round_up(queues * (4 * (2 * nodes + 3) + setting.nvl_buffer * (hidden_bytes + _NVL_EXTRA_BYTES)), 128)


def rdma_hint(setting: Setting, hidden_bytes: int, num_ranks: int) -> int:
    """Work out `Config.get_rdma_buffer_size_hint`."""
    if num_ranks <= NVLINK_DOMAIN:
        return 0
    queues = setting.num_sms // 2 * (num_ranks // NVLINK_DOMAIN)
    return round_up(queues * (144 + 2 * rdma_slots(setting) * (hidden_bytes + _RDMA_EXTRA_BYTES)), 128)


def size_of(target: Target, setting: Setting) -> BufferSize:
    # BF16 even with FP8 dispatch, since combine and the backward pass are BF16.
    shape = 2 * target.workload.hidden, target.workload.num_ranks
    # Fewer queue pairs than SMs is a device trap across nodes.
    return BufferSize(nvl_hint(setting, *shape), rdma_hint(setting, *shape), max(setting.num_sms, DEFAULT_QPS))


def internode_token_bytes(workload: Workload) -> int:
    """Size one slot of V1's internode queues, for the largest of the calls."""
    return round_up(2 * workload.hidden + 8 + 8 * workload.top_k, 16)


def _offsets_fit(target: Target, setting: Setting) -> bool:
    """Check what DeepEP computes in 32 bits: byte offsets in early releases, and the count of elements in all."""
    work = target.workload
    slots = setting.num_sms // 2 * work.num_ranks * setting.nvl_buffer
    per_slot = 2 * work.hidden + 4 + 12 * work.top_k if target.release in EARLY_RELEASES else work.hidden
    return slots * per_slot < INT_MAX


def _counts_fit(target: Target, setting: Setting) -> bool:
    nodes, channels, token = target.num_nodes, setting.num_sms // 2, internode_token_bytes(target.workload)
    token = token // 2 if target.workload.fp8 else token
    per_node = target.workload.num_experts // nodes
    rdma = 8 * (9 + per_node) <= 2 * channels * rdma_slots(setting) * token
    return rdma and per_node + 4 * nodes <= channels * setting.nvl_buffer * token


def _sm_rules(target: Target, setting: Setting) -> Iterator[Breach]:
    yield from sm_rules(target, setting)
    yield from limits.fits_gpu(target, setting)
    if target.num_nodes > 1 and not 4 <= setting.num_sms <= 56:
        yield "num_sms", "across nodes num_sms must be 4 to 56, or combine's set-up kernel does not fit one block"


def _chunk_rules(target: Target, setting: Setting) -> Iterator[Breach]:
    nodes, nvl, rdma = target.num_nodes, setting.nvl_buffer, setting.rdma_buffer
    if not 0 < setting.nvl_chunk < nvl:
        yield "nvl_chunk", f"the NVL chunk must be 1 to {nvl - 1}, below the queue's {nvl} slots"
    if not 0 < setting.rdma_chunk <= rdma // 2:
        yield "rdma_chunk", f"the RDMA chunk must be 1 to {rdma // 2}, half the queue's {rdma} slots"
    if setting.op == "combine" and nodes == 1 and setting.nvl_chunk > nvl - 22:
        yield "nvl_chunk", f"combine hangs with an NVL chunk above {nvl - 22}, as it releases 22 slots late"
    if setting.op == "combine" and nodes > 1:
        # The NVL slots that it gives to each node, and the warps that forward one node's rows.
        share, forwarders = nvl // nodes, max(24 // nodes, 1)
        if nvl % nodes:
            yield "nvl_buffer", f"combine cannot split {nvl} NVL slots evenly between {nodes} nodes"
        if setting.nvl_chunk > share - forwarders:
            yield "nvl_chunk", f"on {nodes} nodes combine needs an NVL chunk of {share - forwarders} or less"
        if setting.rdma_chunk < forwarders:
            yield "rdma_chunk", f"on {nodes} nodes combine needs an RDMA chunk of {forwarders} or more"
        if setting.rdma_chunk >= share:
            yield "rdma_chunk", f"on {nodes} nodes combine needs an RDMA chunk below {share}"


def _size_rules(target: Target, setting: Setting) -> Iterator[Breach]:
    size, hidden = size_of(target, setting), target.workload.hidden
    if target.num_nodes == 1:
        if not _offsets_fit(target, setting):
            yield "num_sms", f"at hidden size {hidden} the NVL queues would overflow DeepEP's 32-bit offsets"
        if size.nvl_bytes // 16 >= INT_MAX:
            yield "num_sms", "the NVL buffer would reach DeepEP's limit of 32 GiB"
    elif size.nvl_bytes >= INT_MAX:
        yield "num_sms", "the NVL buffer would reach 2 GiB, DeepEP's limit across nodes"
    elif size.rdma_bytes >= INT_MAX:
        yield "num_sms", "the RDMA buffer would reach DeepEP's limit of 2 GiB"
    elif setting.op == "dispatch" and not _counts_fit(target, setting):
        yield "num_sms", "the queues are too small to hold the exchange of token counts"


_RULES = {("num_sms",): _sm_rules, ("nvl_chunk", "rdma_chunk"): _chunk_rules, ("num_sms", "rdma_chunk"): _size_rules}


def shape_problems(target: Target) -> Iterator[str]:
    yield from limits.group_problems(target)
    work, counts = target.workload, sorted(defaults_of(target.release))
    if work.num_ranks not in counts:
        yield (
            f"DeepEP V1 (release {target.release}) has no kernels for {work.num_ranks} ranks. Set [parallelism] "
            f"expert_parallel_degree to one of {', '.join(map(str, counts))}, {OTHERWISE}"
        )
    yield from limits.pcie_pairs(target)
    if target.gpu.older_than(SM90):
        yield from _sm80_problems(target)
        return
    internode = work.num_ranks > NVLINK_DOMAIN
    if internode_token_bytes(work) + 8 > 16384 if internode else work.hidden > 8176:
        yield (
            f"hidden size {work.hidden} is too wide for DeepEP V1, which passes each row through 16 KB of shared "
            f'memory and traps on a wider one. Use DeepEP 2.x with backend = "deepep-v2", {OTHERWISE}'
        )
    if not internode:
        yield from _one_node_problems(target)
        return
    yield from limits.hidden_multiple(work, 256, "DeepEP V1 across nodes")
    yield from limits.local_experts(work, 64, "DeepEP V1 across nodes")
    if (reach := _nodes_in_reach(work, target.num_nodes)) > 8:
        yield (
            f"DeepEP V1 sends a token to at most 8 nodes, and top_k = {work.top_k} can reach {reach}. "
            f"Use fewer nodes or group-limited routing, {OTHERWISE}"
        )


def _sm80_problems(target: Target) -> Iterator[str]:
    """Apply the limits of a build with DISABLE_SM90_FEATURES. Its rows do not pass through shared memory."""
    work, name = target.workload, target.gpu.name
    if target.release == "2.1" or target.gpu.older_than(SM80):
        yield from limits.needs_sm90(target, f"DeepEP {target.release}")
    if work.num_ranks > NVLINK_DOMAIN:
        yield (
            f"{name} needs DeepEP's SM80 build, which has no internode kernels, so it cannot join {work.num_ranks} "
            f"ranks. Set [parallelism] expert_parallel_degree to {NVLINK_DOMAIN} or less, {OTHERWISE}"
        )
    if work.fp8:
        yield f"{name} needs DeepEP's SM80 build, which has no FP8. Set fp8 = false"
    yield from _one_node_problems(target)


def _one_node_problems(target: Target) -> Iterator[str]:
    step = 256 if target.release == "1.2.1" else 16
    yield from limits.hidden_multiple(target.workload, step, f"DeepEP release {target.release}")
    yield from limits.local_experts(target.workload, 128, "DeepEP V1 on one node")


def _nodes_in_reach(work: Workload, nodes: int) -> int:
    per_group, per_node = work.num_experts // work.num_expert_groups, work.num_experts // nodes
    starts = range(0, work.num_experts, per_group)
    spans = sorted((start + per_group - 1) // per_node - start // per_node + 1 for start in starts)
    return min(work.top_k, nodes, sum(spans[-work.num_limited_groups :]))


def fabric_keyword(installed: Installed) -> str | None:
    """Name the argument of `Buffer` that turns fabric memory on. Before 2.0, `allow_mnnvl` only concerns NVSHMEM."""
    if FABRIC in inspect.signature(pristine(installed.module.Buffer).__init__).parameters:
        return FABRIC
    return "allow_mnnvl" if installed.release == "2.1" else None


def uses_fabric(placement: Placement, stated: bool | None, offered: bool) -> bool:
    """Decide on fabric memory, or refuse the group. Hosts whose domain is unknown are taken to share one.

    Each run of 8 ranks maps each other's memory: on one host, or as fabric memory across hosts.
    """
    ranks, hosts, domains = placement
    runs = (slice(start, start + NVLINK_DOMAIN) for start in range(0, len(ranks), NVLINK_DOMAIN))
    if (run := next((run for run in runs if len(set(hosts[run])) > 1), None)) is None:
        if stated and not offered:
            raise InputError(f"[deepep] use_fabric is set, and this DeepEP has no fabric memory. {_UPGRADE}.")
        return bool(stated)
    known = set(domains) - {None}
    if len(ranks) > NVLINK_DOMAIN:
        why, remedy = f"with fabric memory it is tuned for at most {NVLINK_DOMAIN} ranks", _ONE_HOST
    elif "" in known or len(known) > 1:
        why = "these hosts share no NVLink domain"
        remedy = f"{_ONE_HOST}, or ask for hosts with one ClusterUUID and CliqueId in `nvidia-smi -q`"
    elif not offered:
        why, remedy = "this DeepEP has no fabric memory, with which hosts of one NVLink domain can do that", _UPGRADE
    elif stated is False:
        why, remedy = "[deepep] use_fabric is false", "Remove that if the hosts share an NVLink domain"
    else:
        return True
    raise InputError(
        f"ranks {', '.join(map(str, ranks[run]))} of an expert-parallel group are spread over the hosts "
        f"{', '.join(dict.fromkeys(hosts[run]))}. In DeepEP V1 each run of {NVLINK_DOMAIN} group ranks maps each "
        f"other's memory, and {why}. {remedy}, {_OTHERWISE}"
    )


class DeepEPV1Transport(DeepEPTransport):
    name, title, buffer_title = "deepep-v1", "DeepEP V1", "DeepEP V1's Buffer"
    knobs = (
        NUM_SMS,
        Knob("nvl_chunk", "NVL chunk"),
        Knob("nvl_buffer"),
        Knob("rdma_chunk", "RDMA chunk"),
        Knob("rdma_buffer"),
    )
    releases = ("1", "1.2.1", "2.1", "hybrid")  # "1" is the last commit before 2.0, which still calls itself 1.2.1
    options: ClassVar[Options] = {FABRIC: False}
    mild_options = (FABRIC,)
    rules, sized_by = _RULES, ("num_sms", "rdma_chunk")
    shape_problems = staticmethod(shape_problems)

    def default(self, target: Target, deepep: Table | None = None) -> Pair:
        row = defaults_of(target.release)[target.workload.num_ranks]
        queues = {"nvl_buffer": target.facts.get("nvl_buffer", row.nvl_buffer), "rdma_buffer": DEFAULT_RDMA_BUFFER}
        if deepep:
            # Combine splits the NVL queue evenly between the nodes.
            asked = round_up(deepep.nvl_buffer_size or 0, target.num_nodes), deepep.rdma_buffer_size or 0
            queues = dict(zip(queues, map(max, queues.values(), asked), strict=True))
        chunks = zip(OPS, (row.dispatch, row.combine), strict=True)
        return Pair(
            *(self.setting(op, num_sms=DEFAULT_SMS, nvl_chunk=n, rdma_chunk=r, **queues) for op, (n, r) in chunks)
        )

    def built_in_axes(self, target: Target, deepep: Table, op: Op) -> Axes:
        ladder, chunks = (_SMS_ONE_NODE, _ONE_NODE) if target.num_nodes == 1 else (_SMS_ACROSS_NODES, _ACROSS_NODES)
        return {"num_sms": limits.sm_counts(target, deepep, ladder), **chunks[op]}

    def size(self, target: Target, settings: Iterable[Setting]) -> BufferSize:
        return functools.reduce(BufferSize.covering, (size_of(target, setting) for setting in settings), BufferSize())

    def options_on(self, placement: Placement, release: str, stated: Options, facts: Mapping[str, int]) -> Options:
        offered = bool(facts.get("fabric", release != "1.2.1"))  # release 1 gained it on the way
        return {FABRIC: uses_fabric(placement, stated.get(FABRIC), offered)}

    def sharing_problem(self, num_ranks: int) -> str | None:
        return None if num_ranks == 2 else super().sharing_problem(num_ranks)

    def count_nodes(self, num_ranks: int, given: int) -> int:
        return max(num_ranks // NVLINK_DOMAIN, 1)  # compiled into its kernels

    def facts(self, target: Target, installed: Installed, visible_gpus: int) -> dict[str, int]:
        """Read the queue depth of the installed table. `Config` hides it, but its size hint grows with it."""
        if visible_gpus == 1:
            logger.warning(
                "this rank sees one GPU, but DeepEP V1 maps the memory of its peers' GPUs. If its Buffer cannot be "
                "built, let every rank see all GPUs of its node: with srun, use --gpus-per-node and not --gpus-per-task"
            )
        buffer, num_ranks = pristine(installed.module.Buffer), target.workload.num_ranks
        try:
            config = buffer.get_dispatch_config(num_ranks)
        except AssertionError:
            raise InputError(
                f"the installed deep_ep has no default settings for {num_ranks} ranks. "
                "Upgrade it, or change [parallelism] expert_parallel_degree."
            ) from None
        hint = functools.partial(inspect.unwrap(type(config).get_nvl_buffer_size_hint), config)
        queues = max(installed.module.Buffer.num_sms // 2, 1) * min(num_ranks, NVLINK_DOMAIN)
        slots, rest = divmod(hint(2048, num_ranks) - hint(1024, num_ranks), 1024 * queues)
        return {"fabric": int(bool(fabric_keyword(installed))), **({} if rest else {"nvl_buffer": slots})}

    def remarks(self, target: Target, deepep: Table) -> list[str]:
        return super().remarks(target, deepep) + [
            f"[deepep] {name}_size = {asked} is raised to {used}: on {target.workload.num_ranks} ranks a queue must be "
            "no shallower than DeepEP's default, as smaller ones have crashed, and must split evenly between the nodes"
            for name, used in self.default(target, deepep).dispatch.pinned
            if (asked := getattr(deepep, f"{name}_size")) not in (None, used)
        ]

    def labels(self, num_ranks: int | None) -> dict[str, str]:
        unused = "rdma_chunk" if num_ranks and num_ranks <= NVLINK_DOMAIN else None
        return {name: label for name, label in super().labels(num_ranks).items() if name != unused}

    def describe_buffer(self, target: Target, size: BufferSize, default: Pair) -> tuple[list[str], dict[str, Any]]:
        nvl, rdma = (
            f"{num_bytes:,} {link} bytes ({num_bytes / MB:,.0f} MiB) with {slots} slots a queue"
            for link, num_bytes, (_, slots) in zip(("NVL", "RDMA"), size, default.dispatch.pinned, strict=False)
        )
        unneeded = "no RDMA bytes or queue pairs, which only several nodes need"
        lines = [nvl, rdma, f"{size.num_qps} queue pairs"] if size.rdma_bytes else [nvl, unneeded]
        return lines, {"buffer": size._asdict()}

    def export(self, form: str, pair: Pair, num_ranks: int | None) -> str:
        if form == "sglang":  # the value of its --deepep-config
            return json.dumps({f"normal_{setting.op}": config_keywords(setting) for setting in pair}, indent=2)
        across = num_ranks is None or num_ranks > NVLINK_DOMAIN
        if form == "megatron":
            remedy = "`epautotune run --result FILE` gives Megatron the winners whole."
            lines = [f"# Megatron takes no chunks, so the measured gain may not hold. {remedy}"]
            if across and pair.num_sms > DEFAULT_QPS and pair.num_sms != 2 * DEFAULT_QPS:
                trap = f"Megatron's Buffer has {DEFAULT_QPS} queue pairs, so across nodes {pair.num_sms} SMs would trap"
                raise InputError(f"{trap}, and this result is not known to be for one node. {remedy}")
            return "\n".join([*lines, limits.megatron_line(pair, "--moe-deepep-num-sms")])
        lines = ["import deep_ep", ""]
        for setting in pair:
            keywords = [f"    {name}={value}," for name, value in config_keywords(setting).items()]
            lines += [f"{setting.op}_config = deep_ep.Config(", *keywords, ")"]
        lines.append("# Pass them as config= in all four calls, and size deep_ep.Buffer from their hints.")
        if across:
            num_qps = max(pair.num_sms, DEFAULT_QPS)
            lines.append(
                f"num_qps_per_rank = {num_qps}  # for deep_ep.Buffer: across nodes, fewer than num_sms is a trap"
            )
        return "\n".join(lines)

    def read_exported(self, stated: Stated) -> Imported | None:
        """Both forms are arguments of `deep_ep.Config`, whose own defaults fill in what is left out."""
        defaults: dict[str, int | None] = {keyword: CONFIG_DEFAULTS[knob] for knob, keyword in CONFIG_KEYWORDS.items()}
        for form, pattern in (("sglang", "normal_{}"), ("python", "{}_config")):
            names = {op: pattern.format(op) for op in OPS}
            if any(name in stated for name in names.values()):
                required = {"num_sms": None} if form == "sglang" else {}  # which SGLang reads itself
                values = {op: stated.arguments(name, defaults | required).values() for op, name in names.items()}
                partial = any(len(stated.table(name)) < len(defaults) for name in names.values())
                knobs = {op: dict(zip(CONFIG_KEYWORDS, values[op], strict=True)) for op in OPS}
                return Imported(form, knobs, [_PARTIAL] * partial)
        return None

    def export_buffer(self, pair: Pair, options: Options) -> list[str]:
        note = f"# DeepEP 2.1's Buffer takes allow_mnnvl in place of {FABRIC}."
        return super().export_buffer(pair, options) + [note] * options[FABRIC]


def config_keywords(setting: Setting) -> dict[str, int]:
    return {keyword: getattr(setting, knob) for knob, keyword in CONFIG_KEYWORDS.items()}


TRANSPORT = DeepEPV1Transport()
