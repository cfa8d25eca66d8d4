"""DeepEP V1's knobs, defaults, axes and exported forms."""

import functools
import inspect
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from epautotune.errors import InputError
from epautotune.files import MB
from epautotune.log import logger
from epautotune.space.settings import OPS, BufferSize, Op, Pair, Setting, round_up
from epautotune.space.stated import Imported, Stated
from epautotune.space.target import NUM_SMS, NVLINK_DOMAIN, Axes, Knob, Options, Placement, Target, Transport
from epautotune.transports.deepep_limits import link_remarks, sm_counts
from epautotune.transports.deepep_v1.fabric import FABRIC, fabric_keyword, uses_fabric
from epautotune.transports.deepep_v1.rules import RULES, shape_problems
from epautotune.transports.deepep_v1.tables import (
    CONFIG_DEFAULTS,
    DEFAULT_QPS,
    DEFAULT_RDMA_BUFFER,
    DEFAULT_SMS,
    defaults_of,
    size_of,
)
from epautotune.transports.installed import Installed
from epautotune.transports.wrapping import pristine

if TYPE_CHECKING:
    from epautotune.config.schema import DeepEP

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


class DeepEPV1Transport(Transport):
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
    glue_flag = "HAVE_DEEP_EP"
    rules, sized_by = RULES, ("num_sms", "rdma_chunk")
    shape_problems = staticmethod(shape_problems)

    def default(self, target: Target, deepep: "DeepEP | None" = None) -> Pair:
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

    def built_in_axes(self, target: Target, deepep: "DeepEP", op: Op) -> Axes:
        ladder, chunks = (_SMS_ONE_NODE, _ONE_NODE) if target.num_nodes == 1 else (_SMS_ACROSS_NODES, _ACROSS_NODES)
        return {"num_sms": sm_counts(target, deepep, ladder), **chunks[op]}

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

    def remarks(self, target: Target, deepep: "DeepEP") -> list[str]:
        return link_remarks(target) + [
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
        if form != "python":
            raise InputError(f"winners of {self.title} have no {form} form. Use --to sglang or --to python.")
        lines = ["import deep_ep", ""]
        for setting in pair:
            keywords = [f"    {name}={value}," for name, value in config_keywords(setting).items()]
            lines += [f"{setting.op}_config = deep_ep.Config(", *keywords, ")"]
        lines.append("# Pass them as config= in all four calls, and size deep_ep.Buffer from their hints.")
        if num_ranks is None or num_ranks > NVLINK_DOMAIN:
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
        return [f"# DeepEP 2.1's Buffer takes allow_mnnvl in place of {FABRIC}."] if options[FABRIC] else []


def config_keywords(setting: Setting) -> dict[str, int]:
    return {keyword: getattr(setting, knob) for knob, keyword in CONFIG_KEYWORDS.items()}


TRANSPORT = DeepEPV1Transport()
