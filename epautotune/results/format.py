"""The result file. Only `format`, `backend`, `dispatch` and `combine` are required."""

import contextlib
import dataclasses
import json
import os
import re
import statistics
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_origin

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from epautotune.config.values import nearest, parse_json
from epautotune.errors import InputError
from epautotune.files import read_text, write_atomically
from epautotune.space.settings import OPS, Op, Pair, Setting, Stated
from epautotune.space.target import Target, Transport, Workload
from epautotune.transports.registry import TRANSPORTS, transport_named

FORMAT = 1
MAX_FILE_MB = 64
MAX_EXPORT_CHARS = 2**14
MAX_TABLE_KEYS = 1000
MIN_SAMPLES = 3  # of a rank, for anything to be said of it
_NOISY_SPREAD = 0.2  # interquartile range over median
_JSON_FOR_PATH = re.compile(r'(^|/)\s*\{\s*"')  # as SGLang's flag takes it; a config has made it absolute

KnobValue = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Duration = Annotated[float, Field(ge=0, le=1e15)]
Share = Annotated[float, Field(ge=-1e15, le=1)]
Status = Literal["ok", "wrong", "hang", "trap", "killed", "error", "skipped"]


class NewerFormat(InputError):
    """A file that a later version wrote."""


def migrate(data: dict[str, Any]) -> dict[str, Any]:
    """Bring a record, or a line of a journal, from the form that an earlier release stored to today's."""
    # The first release had no buffer modes, and always tuned with these.
    if data.get("backend") == "deepep-v2" and data.get("environment") is not None and data.get("options") is None:
        modes = ("prefer_overlap_with_compute", "allow_hybrid_mode", "allow_multiple_reduction")
        return data | {"options": dict.fromkeys(modes, True), "options_assumed": True}
    # Its journals list a setting's values in this order, with no names.
    if "event" in data and isinstance(setting := data.get("setting"), list) and setting[2:]:
        knobs = ("num_sms", "nvl_chunk", "nvl_buffer", "rdma_chunk", "rdma_buffer", "num_qps")
        return data | {"setting": [setting[0], dict(zip(knobs, setting[1:], strict=True))]}
    return data


def _lower_known(data: Any, known: Container[str], where: str = "") -> Any:
    """Put an object's known keys in lower case, and leave the others as they are."""
    if not isinstance(data, dict) or "".join(data).islower():
        return data
    names = [key.lower() if key.lower() in known else key for key in data]
    if len(set(names)) < len(names):
        raise InputError(f"{where}{Counter(names).most_common(1)[0][0]} is set twice. Keep one of the two")
    return dict(zip(names, data.values(), strict=True))


def _refuse_long(table: Any) -> Any:
    inner = table.values() if isinstance(table, dict) else ()
    if sum(1 + len(value) if isinstance(value, dict) else 1 for value in inner) > MAX_TABLE_KEYS:
        raise ValueError(f"more than the limit of {MAX_TABLE_KEYS:,} keys")
    return table


class Record(BaseModel):
    """Unknown keys are kept, so that a file with more in it survives a round trip."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False, defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Bound the errors of every list and table, as each takes a thousand times the bytes that cause it."""
        bounds: dict[Any, Any] = {list: pydantic.FailFast(), dict: BeforeValidator(_refuse_long)}
        for field in cls.model_fields.values():
            if bound := bounds.get(get_origin(field.annotation)):
                field.metadata = [*field.metadata, bound]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_any_case_and_age(cls, data: Any) -> Any:
        return migrate(_lower_known(data, cls.model_fields)) if isinstance(data, dict) else data

    @pydantic.model_serializer(mode="wrap")
    def _keep_unknown_nulls(self, dump: Any) -> Any:
        return dump(self) | {key: None for key, value in (self.model_extra or {}).items() if value is None}

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True, indent=1) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json())


_KNOB_FIELDS: dict[str, Any] = {k.name: (KnobValue | None, None) for one in TRANSPORTS.values() for k in one.knobs}
_EveryKnob: Any = pydantic.create_model("_EveryKnob", __base__=Record, **_KNOB_FIELDS)


class Knobs(_EveryKnob):
    """One op's knobs. Every transport's knob is a field, which is None where the file leaves it out."""

    num_sms: Annotated[int, Field(gt=0, lt=2**31, strict=True)]

    def setting(self, op: Op, transport: Transport) -> Setting:
        return transport.setting(op, **{knob.name: getattr(self, knob.name) or 0 for knob in transport.knobs})


class Choice(Record):
    """Settings for both ops. A time is that of the op's forward and backward call together, on the slowest rank."""

    dispatch: Knobs
    combine: Knobs
    dispatch_us: Duration | None = None
    combine_us: Duration | None = None
    time_us: Duration | None = None
    overlap_us: Duration | None = None  # with GEMMs running beside the calls
    buffer_bytes: Whole | None = None
    _transport: Transport | None = None  # told by the result that holds it

    @classmethod
    def of(
        cls, target: Target, pair: Pair, times_us: Mapping[Setting, float], overlap_us: float | None = None
    ) -> "Choice":
        dispatch, combine = (Knobs(**target.transport.knobs_of(setting)) for setting in pair)
        dispatch_us, combine_us = (round(times_us[s], 3) if s in times_us else None for s in pair)
        choice = cls(
            dispatch=dispatch,
            combine=combine,
            dispatch_us=dispatch_us,
            combine_us=combine_us,
            time_us=None if dispatch_us is None or combine_us is None else round(dispatch_us + combine_us, 3),
            overlap_us=overlap_us,
            buffer_bytes=target.size(pair).total_bytes or None,
        )
        choice._transport = target.transport
        return choice

    @property
    def pair(self) -> Pair:
        assert self._transport is not None
        return Pair(*(getattr(self, op).setting(op, self._transport) for op in OPS))


class Trial(Knobs):
    op: Op
    status: Status
    time_us: Duration | None = None
    samples: Whole = 0
    cause: str | None = None

    @classmethod
    def of(cls, setting: Setting, transport: Transport, **outcome: Any) -> "Trial":
        return cls(op=setting.op, **transport.knobs_of(setting), **outcome)


class Gain(Record):
    """Time saved against the baseline, as a share of the baseline's time, with its interval."""

    value: Share
    low: Share
    high: Share
    rounds: Whole = 0


class StepPoint(Record):
    """One finalist in the job's steps. `gain` is the share of the baseline's step time that it saves."""

    num_sms: Whole
    steps: Whole = 0  # that were timed
    step_s: Duration | None = None
    gain: Share | None = None
    low: Share | None = None
    high: Share | None = None


class Steps(Record):
    """The comparison of the finalists in the job's own steps."""

    final: bool = False
    count: Whole = 0  # of the steps that it took
    step_s: Duration | None = None  # with the winner
    baseline_step_s: Duration | None = None
    gain: Gain | None = None  # of step time; None if the baseline is kept
    transfer_share: Share | None = None  # of the winner's step, from the number of calls and their times at start-up
    points: list[StepPoint] = []  # in the order of the finalists
    stopped: str | None = None  # why the steps could not decide


class Breakdown(Record):
    """Where the time of a sample of the job's steps went, in the expert-parallel group that lost most to waiting."""

    transfer_share: Share
    wait_share: Share  # what the ranks wait in DeepEP's calls for the last of them
    imbalance: Duration | None = None  # rows that the busiest rank receives, over the mean
    late_rank: Whole | None = None  # that the others wait for most, if one stands out
    late_host: str | None = None
    cause: Literal["gc", "link", "rows", "host"] | None = None
    advice: Literal["gc", "node", "router", "compare"] | None = None  # the next step that is worth most
    advice_share: Share | None = None  # the most that it can save


class Traffic(Record):
    """BF16 bytes of one call on the mean rank, counted as DeepEP's tests count them."""

    nvl_bytes: Whole
    rdma_bytes: Whole = 0


class RankTimes(Record):
    """One rank's own times for the winners. Sample i of every rank comes from the same calls."""

    rank: Whole
    host: str
    samples_us: list[Duration]


def noise_warnings(ranks: Sequence[RankTimes]) -> list[str]:
    slowest = [max(times) for times in zip(*(rank.samples_us for rank in ranks), strict=False)]
    if len(slowest) < MIN_SAMPLES:
        return []
    low, middle, high = statistics.quantiles(slowest, method="inclusive")
    if middle <= 0 or (share := (high - low) / middle) <= _NOISY_SPREAD:
        return []
    return [
        f"The run was noisy: the middle half of the samples spans {share:.0%} of their median. Use the nodes "
        "exclusively, or take more samples."
    ]


class Environment(Record):
    gpu: str = ""
    gpu_sms: Whole = 0
    num_nodes: Whole = 1
    device: str = ""
    release: str = ""
    build: str = ""
    torch: str = ""
    cuda: str = ""
    driver: str = ""
    epautotune: str = ""
    # Those of NCCL, NVSHMEM and DeepEP that affect transport and are set, on the lead. None: not recorded.
    variables: Annotated[dict[str, str], BeforeValidator(_refuse_long)] | None = None
    shared_gpu: bool | None = None  # the ranks took turns on one GPU, so the timings mean nothing


class Tuning(Record):
    strategy: str = ""
    objective: str = ""
    routing: str = ""
    finished: bool = True
    max_sms: Whole | None = None
    candidates: Whole = 0
    calls: Whole = 0
    restarts: Whole = 0
    kernel_s: Duration | None = None  # what compiling one kernel took
    seconds: dict[str, Duration] = {}  # by phase


_StoredWorkload = Annotated[
    Workload,
    BeforeValidator(lambda data: _lower_known(data, Workload.__annotations__)),
    pydantic.PlainSerializer(lambda workload: vars(workload)),  # which has the unknown keys too
]


class Result(Choice):
    format: int
    backend: Annotated[str, AfterValidator(lambda name: transport_named(name).name)]
    source: Literal["tuned", "cache", "file", "default"] = "file"
    imported_from: str | None = None  # the form of another tool's file that it was read from
    created: str | None = None
    workload: _StoredWorkload | None = None
    environment: Environment | None = None
    options: Annotated[dict[str, pydantic.StrictBool], BeforeValidator(_refuse_long)] | None = None  # of its buffer
    options_assumed: bool | None = None  # nobody chose them, so a job that chooses none either may differ
    num_qps_per_rank: Whole | None = None
    default: Choice | None = None
    baseline: Choice | None = None
    baseline_source: Literal["default", "config", "framework"] | None = None
    gain: Gain | None = None
    traffic: Traffic | None = None
    tuning: Tuning | None = None
    notes: list[str] = []
    warnings: list[str] = []  # the notes that every start on this result logs
    sm_curve: list[Choice] = []
    finalists: list[Choice] = []  # soaked for a comparison in steps, the baseline first
    home: Choice | None = None  # the finalist with the baseline's SM counts, if its chunks were confirmed to be faster
    steps: Steps | None = None
    breakdown: Breakdown | None = None
    ranks: list[RankTimes] = []
    trials: list[Trial] = []
    key: dict[str, Any] | None = None  # what the cache compares

    @pydantic.model_validator(mode="after")
    def _check_winners(self) -> "Result":
        if self.transport.shares_sms and self.dispatch.num_sms != self.combine.num_sms:
            raise ValueError("dispatch and combine must have the same num_sms")
        sizes = [value for value in dataclasses.astuple(self.workload) if type(value) is int] if self.workload else []
        if not all(0 < size < 2**31 for size in sizes):
            raise ValueError("the workload's sizes must be from 1 to 2147483647")
        for choice in filter(None, (self, self.default, self.baseline, self.home, *self.sm_curve, *self.finalists)):
            choice._transport = self.transport
            for op in OPS:
                _check_spelling(op, getattr(choice, op), self.transport)
        required = [knob.name for knob in self.transport.knobs if not knob.zero]
        for op in OPS:
            if missing := [name for name in required if not getattr(getattr(self, op), name)]:
                raise ValueError(f"{op} lacks {', '.join(missing)}")
        return self

    @property
    def transport(self) -> Transport:
        return transport_named(self.backend)

    @property
    def reference(self) -> Choice | None:
        """What the gain was measured against. A file with no baseline was compared with the default."""
        return self.baseline or self.default

    @property
    def untried(self) -> list[Pair]:
        """The finalists, unless the choice among them is made or was given as a file."""
        return [] if self.steps or self.source == "file" else [finalist.pair for finalist in self.finalists]

    @property
    def kept_baseline(self) -> bool:
        return self.source == "default" or bool(self.reference and self.reference.pair == self.pair)

    @property
    def on_gpu(self) -> bool:
        return bool(self.environment and self.environment.device.startswith("cuda"))

    @property
    def shared_gpu(self) -> bool:
        return bool(self.environment and self.environment.shared_gpu)

    @property
    def is_inference(self) -> bool:
        return bool(self.workload and self.workload.mode == "inference")

    @property
    def chosen_in_steps(self) -> bool:
        """True if the winner won by the job's step time, which it may do with slower transfers."""
        return bool(self.steps and self.steps.gain)

    @property
    def overrides_framework(self) -> bool:
        """True for a winner, and for settings that the user stated. Otherwise a framework keeps its own."""
        return not self.kept_baseline or self.baseline_source == "config"

    def exported(self, form: str) -> str:
        """Write the winners in another tool's form."""
        transport = self.transport
        lines = [transport.export(form, self.pair, self.workload.num_ranks if self.workload else None)]
        if form == "python":
            lines += transport.export_buffer(self.pair, transport.options | self.tuned_options)
        return "\n".join(lines)

    @property
    def tuned_options(self) -> dict[str, bool]:
        """The options of the buffer that it was tuned on, as far as they are known."""
        return {name: value for name, value in (self.options or {}).items() if name in self.transport.options}


def _check_spelling(op: Op, knobs: Knobs, transport: Transport) -> None:
    """Refuse an unknown key that may be meant as a knob that is left out, as that one would count as 0."""
    absent = [knob.name for knob in transport.knobs if knob.label and getattr(knobs, knob.name) is None]
    for name, value in (knobs.model_extra or {}).items():
        # Any number may be meant as the knob. Other values are suspect only under a similar name.
        if meant := nearest(name.lower(), absent, 0 if type(value) in (int, float) else 0.8):
            raise ValueError(f"{op} has {name[:60]}, which is no knob of {transport.title}, and lacks {meant}")


R = TypeVar("R", bound=Record)


def read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the JSON object of a result or benchmark file, of a format that this version reads."""
    return _own_document(
        parse_json(read_text(path, MAX_FILE_MB), str(path), "Write it again with `epautotune tune`"), path
    )


def read_given(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Do what `read_document` does for a file that the user names, which may also be in a form that `export` writes."""
    if _JSON_FOR_PATH.search(str(path)) and not os.path.exists(path):
        raise InputError(f"{str(path)[:60]}...: is JSON, where a path is needed. Save it to a file, and name that.")
    text = read_text(path, MAX_FILE_MB)
    if not text.lstrip().startswith("{"):
        return _exported_document(text, path)
    data = parse_json(text, str(path), "Correct it, or name a file that `epautotune tune` or `export` wrote")
    try:
        sglangs = [item for item in data.items() if item[0].lower().startswith("normal_")]
        foreign = None if "format" in map(str.lower, data) else foreign_document(sglangs)
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None
    return {"format": FORMAT, **foreign} if foreign else _own_document(data, path)


def _exported_document(text: str, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a script only if `export` writes each of its lines, in that order, for the settings that it seems to set."""
    lines = code_lines(text) if len(text) <= MAX_EXPORT_CHARS else []
    with contextlib.suppress(InputError):
        if foreign := foreign_document(exported_values(lines)):
            document = {"format": FORMAT, **foreign}
            written = iter(code_lines(parse_record(Result, document, path).exported(foreign["imported_from"])))
            if all(line in written for line in lines):
                return document
    raise InputError(
        f"{path}: is neither a JSON object nor the lines that `epautotune export` writes, and what a script sets is "
        "known only by running it. Set [deepep] backend and num_sms to the job's own, or start the job with "
        "`epautotune run`, which takes all of its settings from its calls."
    )


def _own_document(data: Any, path: str | os.PathLike[str]) -> dict[str, Any]:
    data = _lower_known(data, ("format", "kind"), f"{path}: ")
    if not isinstance(data, dict) or "format" not in data:
        raise InputError(
            f'{path}: not an epautotune file, as it has no "format", nor settings in a form that `export` writes. '
            "Write one with `epautotune tune`."
        )
    if type(data["format"]) is not int:
        raise InputError(f'{path}: "format" is {json.dumps(data["format"])[:40]}, not a whole number. Write {FORMAT}.')
    if data["format"] != FORMAT:
        kind = NewerFormat if data["format"] > FORMAT else InputError
        raise kind(f"{path}: has format {data['format']!r}, and this version reads {FORMAT}. Upgrade epautotune.")
    return data


def refuse_newer(path: str | os.PathLike[str]) -> None:
    """Raise NewerFormat for a file that must not be overwritten, as a later version wrote it."""
    try:
        if os.path.isfile(path):
            read_document(path)
    except InputError as error:
        if isinstance(error, NewerFormat):
            raise


def parse_record(kind: type[R], data: object, origin: object) -> R:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in [".".join(map(str, first["loc"]))] if part)
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{origin}: {where}{cause}. Correct the file or write it again.") from None


def load_result(path: str | os.PathLike[str]) -> Result:
    """Read a file written by `epautotune tune` or by the start-up hook, or settings in a form that `export` writes."""
    data = read_given(path)
    if data.get("kind") == "benchmark":
        raise InputError(f"{path}: is a benchmark, not a result. Name a file written by `epautotune tune`.")
    return parse_record(Result, data, path)


# What `export` writes is read back, and so is SGLang's JSON. No other script is, as only running it would tell.
FORM_TITLES = {"sglang": "SGLang's settings", "megatron": "Megatron's settings", "python": "Python lines"}
_CALL = re.compile(r"^(\w+) = (?:deep_ep\.Config|dict)\(([^()]*)\)", re.MULTILINE)
_KEYWORD = re.compile(r"\b(\w+)=(\d{1,10}|True|False)\b")
_VARIABLE = re.compile(r'(?:^export |^os\.environ\["|"(?=--))([\w-]+)(?:=| |"\] = ")(\d{1,10})', re.MULTILINE)


def code_lines(text: str) -> list[str]:
    """List a script's lines without comments, blank lines and the blanks at their ends."""
    return [code for line in text.split("\n") if (code := f" {line}".partition(" #")[0].strip())]


def exported_values(lines: list[str]) -> list[tuple[str, Any]]:
    """List the names and values in lines as `export` writes them. The caller must check that they are such lines."""
    text, switches = "\n".join(lines), {"True": True, "False": False}
    calls = [
        (name, {key: switches[value] if value in switches else int(value) for key, value in _KEYWORD.findall(inside)})
        for name, inside in _CALL.findall(text)
    ]
    return [*calls, *((name, int(value)) for name, value in _VARIABLE.findall(text))]


def foreign_document(values: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    """Return a result's keys, less its format, or None if no transport finds settings of its own."""
    stated = Stated(values)
    for transport in TRANSPORTS.values():
        if imported := transport.read_exported(stated):
            built_with = stated.table("buffer_arguments") if "buffer_arguments" in stated else {}
            options = {name: built_with[name] for name in transport.options if name in built_with}
            facts = {"backend": transport.name, "imported_from": imported.form, "notes": list(imported.notes)}
            return dict(imported.knobs.items(), **facts, options=options or None)
    return None
