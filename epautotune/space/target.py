"""Everything that decides which settings are legal: the GPU, the workload, and a transport with its rules."""

import importlib.util
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from epautotune.errors import InputError
from epautotune.space.settings import BufferSize, Imported, Op, Pair, Setting, Stated

SM80, SM90 = 80, 90  # compute capabilities, as major and minor digit


class GpuModel(NamedTuple):
    num_sms: int
    capability: int
    linked: int = 8  # the most GPUs that its NVLink joins
    per_host: int = 8


_AMPERE, _HOPPER = GpuModel(108, SM80), GpuModel(132, SM90)
MODELS = {
    "GB300": GpuModel(152, 103, linked=72, per_host=4),
    "GB200": GpuModel(152, 100, linked=72, per_host=4),
    "B300": GpuModel(148, 103),
    "B200": GpuModel(148, 100),
    "B100": GpuModel(148, 100),
    "GH200": _HOPPER,
    "H200": _HOPPER,
    "H100": _HOPPER,
    "H800": _HOPPER,
    "L20Y": _HOPPER,  # an H800 under another name
    "H20": GpuModel(78, SM90),
    "A100": _AMPERE,
    "A800": _AMPERE,
    "A30": GpuModel(56, SM80, linked=2),
    "L40": GpuModel(142, 89, linked=1),
    "V100": GpuModel(80, 70),
}
_MODEL = re.compile(rf"({'|'.join(MODELS)})(?!\d)")
_CARD = re.compile(r"PCI-?E|NVL(?![A-Z\d])")  # in a slot, with an NVLink bridge at best. NVL72 is a rack


def model_named(name: str) -> GpuModel | None:
    """Find the model in a name such as "NVIDIA H100 80GB HBM3", "a100-pcie-40gb" or "8xH200"."""
    found = _MODEL.search(name.upper())
    if found is None:
        return None
    model, card = MODELS[found[1]], _CARD.search(name.upper())
    if card is None or model.linked != 8:
        return model
    if found[1] in ("H100", "H800") and card[0] != "NVL":
        model = model._replace(num_sms=114)
    return model._replace(linked=4 if found[1] == "H200" else 2)


NVLINK_DOMAIN = 8  # GPUs of an ordinary node
FP8_BLOCK = 128  # columns that share one scale


@dataclass(frozen=True)
class Gpu:
    name: str
    num_sms: int
    capability: int = 0  # as the device reports it: 90 for 9.0. Without a device the name decides

    def older_than(self, capability: int) -> bool:
        """Tell whether the GPU is known to be below a compute capability."""
        model = model_named(self.name)
        return 0 < (self.capability or (model.capability if model else 0)) < capability


@dataclass(frozen=True)
class Workload:
    """What one expert-parallel group moves in one call."""

    hidden: int
    num_experts: int
    top_k: int
    num_tokens: int  # per rank and call
    num_ranks: int
    num_expert_groups: int = 1
    num_limited_groups: int = 1  # how many of the groups a token may use
    dtype: str = "bfloat16"
    fp8: bool = False
    mode: str = "training"

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.num_ranks


class Table(Protocol):
    """What a transport reads of a config's [deepep] table. It also has a key for each of the buffer's options."""

    isolate: bool | None
    nvl_buffer_size: int | None
    rdma_buffer_size: int | None
    search: Any  # [deepep.search], which has a key for each axis


@dataclass(frozen=True)
class Target:
    transport: "Transport"
    release: str  # DeepEP's; empty for a transport that needs none
    gpu: Gpu
    workload: Workload
    num_nodes: int = 1
    token_capacity: int = 0  # the most that a call may carry; at least the workload's
    facts: Mapping[str, int] = field(default_factory=dict, hash=False)  # what the transport has read off the machine
    baseline: Pair | None = None  # the job's own settings, where it has any
    room: BufferSize | None = None  # of a buffer that exists already, and that every candidate must fit
    options: Mapping[str, bool] = field(default_factory=dict, hash=False)  # of its buffer; the rest are filled in
    calls: Mapping[str, int] = field(default_factory=dict, hash=False)  # a framework's arguments that trials repeat

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", {**self.transport.options, **self.options})
        object.__setattr__(self, "num_nodes", self.transport.count_nodes(self.workload.num_ranks, self.num_nodes))
        object.__setattr__(self, "token_capacity", max(self.token_capacity, self.workload.num_tokens))

    def default(self, deepep: Table | None = None) -> Pair:
        return self.transport.default(self, deepep)

    def untuned(self, deepep: Table) -> Pair:
        """Return what the job runs without tuning."""
        return self.baseline or self.default(deepep)

    def size(self, settings: Iterable[Setting]) -> BufferSize:
        return self.transport.size(self, settings)


MAX_TOKENS = 2**20
_MAX_GROUP_TOKENS = 2**27  # as many as the checks can tell apart
_MAX_EXPERTS = 8192


Breach = tuple[str, str]  # the knob to change, and why
# By the swept knobs that they read, so that a large grid asks each question once. Only the first breach is taken,
# so each rule may assume the earlier ones.
Rules = Mapping[tuple[str, ...], Callable[[Target, Setting], Iterator[Breach]]]


def sm_rules(target: Target, setting: Setting, in_pairs: bool = True) -> Iterator[Breach]:
    if setting.num_sms < 2:
        yield "num_sms", "num_sms must be 2 or more"
    if in_pairs and setting.num_sms % 2:
        yield "num_sms", "num_sms must be even, as SMs work in pairs"


def why_illegal(target: Target, setting: Setting) -> str | None:
    return next((reason for rules in target.transport.rules.values() for _, reason in rules(target, setting)), None)


def check_shape(target: Target, origin: str = "config") -> None:
    """Refuse a shape that the transport cannot run with any setting."""
    for problems in (_shape_problems, target.transport.shape_problems):
        for problem in problems(target):
            raise InputError(f"{origin}: {problem}.")


def _shape_problems(target: Target) -> Iterator[str]:
    work = target.workload
    for name, value, limit in (
        ("tokens in a call", work.num_tokens, MAX_TOKENS),
        ("tokens in a call of the whole group", work.num_tokens * work.num_ranks, _MAX_GROUP_TOKENS),
        ("experts", work.num_experts, _MAX_EXPERTS),
    ):
        if value > limit:
            yield f"{value:,} {name} are more than the limit of {limit:,}. Check [model], [training] and num_tokens"
    if work.num_experts % work.num_ranks:
        yield (
            f"{work.num_experts} experts cannot be shared evenly between {work.num_ranks} ranks. "
            "Set [parallelism] expert_parallel_degree to a divisor of num_experts"
        )
    if work.fp8 and work.hidden % FP8_BLOCK:
        yield f"FP8 dispatch needs a hidden size that is a multiple of {FP8_BLOCK}, not {work.hidden}. Set fp8 = false"


Axes = dict[str, tuple[int, ...]]
Options = dict[str, bool]


class Knob(NamedTuple):
    name: str
    label: str = ""  # in reports. A knob without one is pinned: no search changes it
    zero: str = ""  # what 0 stands for, which is also its value when left out. Without this it must be given
    per_op: bool = True  # [deepep.search] lists its values for each op


class Placement(NamedTuple):
    """Where a group's ranks are, in group order."""

    ranks: Sequence[int]  # global
    hosts: Sequence[str]
    domains: Sequence[str | None] = ()  # NVLink's, as far as known: "" ends at its host, and None is unknown


class Kernels(NamedTuple):
    """What an op's calls compile."""

    each: int = 0  # for every new setting
    per_count: int = 0  # besides, for every new SM count
    once: int = 0  # besides, for the first setting

    def total(self, settings: int, sm_counts: int) -> int:
        return settings * self.each + sm_counts * self.per_count + bool(settings) * self.once


NUM_SMS = Knob("num_sms", "SMs", per_op=False)


@dataclass(frozen=True)
class Transport(ABC):
    """Knobs, defaults, rules and sizes. Beside the spec, `backend.py` has `BACKEND` and `patch.py` may have `PATCH`."""

    name: ClassVar[str]  # in [deepep] backend
    title: ClassVar[str]
    knobs: ClassVar[tuple[Knob, ...]]  # `NUM_SMS` first. The search scans the last one first
    rules: ClassVar[Rules] = {("num_sms",): sm_rules}
    options: ClassVar[Options] = {}  # of its buffer, with their defaults. Each is a key of [deepep], never searched
    server_options: ClassVar[dict[str, Options]] = {}  # what each server builds its buffer with unless told otherwise
    mild_options: ClassVar[tuple[str, ...]] = ()  # select no kernels, so a given result goes with either value
    releases: ClassVar[tuple[str, ...]] = ()  # of DeepEP that have it, the one that `plan` assumes first
    buffer_title: ClassVar[str] = "its buffer"
    sized_by: ClassVar[tuple[str, ...]] = ("num_sms",)  # the knobs that `size` reads
    reallocating: ClassVar[tuple[str, ...]] = ()  # the knobs whose change makes a live buffer allocate again
    plain: ClassVar[bool] = False  # torch's own all-to-all, which takes no SMs and says nothing about DeepEP
    compiles: ClassVar[bool] = False  # the first call with each setting builds kernels
    forgets_kernels: ClassVar[bool] = False  # a new buffer or process builds them again
    shares_sms: ClassVar[bool] = True  # a handle ties both ops to one SM count
    fixed_bytes: ClassVar[bool] = False  # no setting changes its buffer's bytes
    default_is_formula: ClassVar[bool] = False  # which only a live buffer can work out

    @abstractmethod
    def default(self, target: Target, deepep: Table | None = None) -> Pair:
        """Return the transport's own choice. With `deepep`, its pinned knobs are the config's."""

    @abstractmethod
    def built_in_axes(self, target: Target, deepep: Table, op: Op) -> Axes:
        """Return the values to try for each knob that has an effect on the target, where the config lists none."""

    def stated_options(self, deepep: Table) -> Options:
        return {name: value for name in self.options if (value := getattr(deepep, name)) is not None}

    def choose_options(self, workload: Workload, stated: Options) -> Options:
        """Return the options for a config that states these."""
        return self.options | stated

    def unusual_options(self, options: Mapping[str, bool]) -> Options:
        return {name: value for name, value in options.items() if value != self.options[name]}

    def size(self, target: Target, settings: Iterable[Setting]) -> BufferSize:
        """Work out the smallest buffer on which all of `settings` run."""
        return BufferSize()

    def switches_freely(self, one: Pair, other: Pair) -> bool:
        """Tell whether two pairs can take turns on a live buffer."""
        return all(a.knobs[n] == b.knobs[n] for a, b in zip(one, other, strict=True) for n in self.reallocating)

    def ties_ops(self, target: Target) -> bool:
        """Tell whether both ops must have the same knobs, SMs aside."""
        return False

    def kernels(self, target: Target, op: Op) -> Kernels:
        return Kernels(int(self.compiles))

    def effective(self, target: Target, setting: Setting) -> Setting:
        """Return what a setting comes down to. Of the built-in ones that come down to the same, one is tried."""
        return setting

    def shape_problems(self, target: Target) -> Iterator[str]:
        """Say why no setting can run the target, each time with the remedy."""
        return iter(())

    def options_on(self, placement: Placement, release: str, stated: Options, facts: Mapping[str, int]) -> Options:
        """Return the options that follow from where a group is. Raise InputError if it cannot run there."""
        return {}

    def sharing_problem(self, num_ranks: int) -> str | None:
        """Say why so many ranks cannot share one GPU."""
        return f"[deepep] share_gpu does not work on {self.title}. Remove it."

    def count_nodes(self, num_ranks: int, given: int) -> int:
        return given

    def facts(self, target: Target, installed: Any, visible_gpus: int) -> dict[str, int]:
        """Read what the rules need off the installed DeepEP. `visible_gpus` is 0 where it does not matter."""
        return {}

    def variables(self) -> str:
        """List the user's variables that select its kernels. Ranks must agree on them, and the cache goes by them."""
        return ""

    def remarks(self, target: Target, deepep: Table) -> list[str]:
        """Name what is not as the config or the user would expect."""
        return []

    def labels(self, num_ranks: int | None) -> dict[str, str]:
        """Name the knobs that have an effect on so many ranks, for reports."""
        return {knob.name: knob.label for knob in self.knobs if knob.label}

    def describe_buffer(self, target: Target, size: BufferSize, default: Pair) -> tuple[list[str], dict[str, Any]]:
        """Return `plan`'s lines about the buffer, and what they add to its JSON."""
        return [f"{size.total_bytes:,} bytes" if size.total_bytes else "none"], {}

    def export(self, form: str, pair: Pair, num_ranks: int | None) -> str:
        """Write the winners in another tool's form."""
        if form != "python":
            raise InputError(f"winners of {self.title} have no {form} form. Use --to python.")
        keywords = {s.op: ", ".join(f"{name}={value}" for name, value in s.knobs.items()) for s in pair}
        return "\n".join(f"{op}_arguments = dict({text})" for op, text in keywords.items())

    def read_exported(self, stated: Stated) -> Imported | None:
        """Find its settings in a file of a form that `export` writes. Raise InputError if they are there but faulty."""
        return None

    def export_buffer(self, pair: Pair, options: Options) -> list[str]:
        """Write, as lines of Python, what the buffer must be built with."""
        keywords = ", ".join(f"{name}={value}" for name, value in self.unusual_options(options).items())
        return [f"buffer_arguments = dict({keywords})  # the buffer that they were tuned on"] * bool(keywords)

    def setting(self, op: Op, /, **values: int) -> Setting:
        """Build a setting from this transport's knobs among `values`."""
        filled = {knob: values.get(knob.name, 0) if knob.zero else values[knob.name] for knob in self.knobs[1:]}
        parts = (tuple((k.name, value) for k, value in filled.items() if bool(k.label) == swept) for swept in (1, 0))
        return Setting(op, values["num_sms"], *parts)

    def knobs_of(self, setting: Setting) -> dict[str, Any]:
        """List a setting's knobs in the transport's order, as files hold them."""
        return {knob.name: getattr(setting, knob.name) for knob in self.knobs}

    def knob(self, name: str) -> Knob:
        return next(knob for knob in self.knobs if knob.name == name)

    def search_key(self, op: Op, axis: str) -> str:
        """Name the key of [deepep.search] that lists an axis."""
        return f"{op}_{axis}" if self.knob(axis).per_op else axis

    def axes(self, target: Target, deepep: Table, op: Op) -> Axes:
        """Return one op's swept values. A list for a knob that has no effect on the target is ignored."""
        default, axes = getattr(self.default(target), op), {}
        for axis, built_in in self.built_in_axes(target, deepep, op).items():
            # Plain all-to-all's default is unchunked, which has no messages in flight to sweep.
            own = () if self.plain else (getattr(default, axis),)
            axes[axis] = tuple(sorted(set(getattr(deepep.search, self.search_key(op, axis)) or (*built_in, *own))))
        return axes

    @property
    def backend(self) -> Any:
        """Load the folder's subclass of `Backend`, which needs torch."""
        return self._module("backend").BACKEND

    @property
    def patch(self) -> Any:
        """Load its subclass of `Patch`."""
        return self._module("patch").PATCH

    @property
    def checks(self) -> Any:
        """Load the `Checks` that the folder adds to `doctor`, if it has a `checks.py`."""
        folder = type(self).__module__.rpartition(".")[0]
        return self._module("checks").CHECKS if importlib.util.find_spec(f"{folder}.checks") else None

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{type(self).__module__.rpartition('.')[0]}.{name}")
