"""The result file. Only `format`, `backend`, `dispatch` and `combine` are required."""

import json
import os
from collections import Counter
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from epautotune.config.workload import Workload
from epautotune.errors import InputError
from epautotune.files import read_text, write_atomically
from epautotune.space.settings import Op, Pair, Setting
from epautotune.space.sizes import buffer_size
from epautotune.space.target import BackendName, Target

FORMAT = 1
MAX_FILE_MB = 64

Knob = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Duration = Annotated[float, Field(ge=0, le=1e15)]
Share = Annotated[float, Field(ge=-1e15, le=1)]
Status = Literal["ok", "wrong", "hang", "trap", "killed", "error", "skipped"]


class Record(BaseModel):
    """Unknown keys are kept, so that a file with more in it survives a round trip."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False, defer_build=True)

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True, indent=1) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json())


class Knobs(Record):
    num_sms: Annotated[int, Field(gt=0, lt=2**31, strict=True)]
    nvl_chunk: Knob | None = None
    nvl_buffer: Knob | None = None
    rdma_chunk: Knob | None = None
    rdma_buffer: Knob | None = None
    num_qps: Knob | None = None

    def setting(self, op: Op) -> Setting:
        return Setting(op, *(getattr(self, name) or 0 for name in Setting._fields[1:]))


def knob_names(backend: str) -> tuple[str, ...]:
    return ("num_sms", "num_qps") if backend == "deepep-v2" else Setting._fields[1:-1]


def knobs_of(setting: Setting, backend: str) -> dict[str, Any]:
    return {name: getattr(setting, name) for name in knob_names(backend)}


class Choice(Record):
    """Settings for both ops. A time is that of the op's forward and backward call together, on the slowest rank."""

    dispatch: Knobs
    combine: Knobs
    dispatch_us: Duration | None = None
    combine_us: Duration | None = None
    time_us: Duration | None = None
    overlap_us: Duration | None = None  # with GEMMs running beside the calls
    buffer_bytes: Whole | None = None

    @property
    def pair(self) -> Pair:
        return Pair(self.dispatch.setting("dispatch"), self.combine.setting("combine"))


def choice_fields(target: Target, pair: Pair) -> dict[str, Any]:
    """The fields of a `Choice` that need no measuring."""
    knobs: dict[str, Any] = {setting.op: knobs_of(setting, target.backend) for setting in pair}
    return {**knobs, "buffer_bytes": buffer_size(target, pair).total_bytes or None}


class Trial(Knobs):
    op: Op
    status: Status
    time_us: Duration | None = None
    samples: Whole = 0
    cause: str | None = None


class Gain(Record):
    """Transfer time saved against the default, as a share of the default's time, with its interval."""

    value: Share
    low: Share
    high: Share
    rounds: Whole = 0


class Traffic(Record):
    """BF16 bytes of one call on the mean rank, counted as DeepEP's tests count them."""

    nvl_bytes: Whole
    rdma_bytes: Whole = 0


class RankTimes(Record):
    """One rank's own times for the winners. Sample i of every rank comes from the same calls."""

    rank: Whole
    host: str
    samples_us: list[Duration]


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
    seconds: dict[str, Duration] = {}  # by phase


class Result(Choice):
    format: int
    backend: BackendName
    source: Literal["tuned", "cache", "file", "default"] = "file"
    created: str | None = None
    workload: Workload | None = None
    environment: Environment | None = None
    num_qps_per_rank: Whole | None = None
    default: Choice | None = None
    gain: Gain | None = None
    traffic: Traffic | None = None
    tuning: Tuning | None = None
    notes: list[str] = []
    sm_curve: list[Choice] = []
    ranks: list[RankTimes] = []
    trials: list[Trial] = []
    key: dict[str, Any] | None = None  # what the cache compares

    @model_validator(mode="after")
    def _check_winners(self) -> "Result":
        if self.dispatch.num_sms != self.combine.num_sms:
            raise ValueError("dispatch and combine must have the same num_sms")
        sizes = [value for value in vars(self.workload).values() if type(value) is int] if self.workload else []
        if not all(0 < size < 2**31 for size in sizes):
            raise ValueError("the workload's sizes must be from 1 to 2147483647")
        required = knob_names(self.backend) if self.backend == "deepep-v1" else ()
        for op, knobs in (("dispatch", self.dispatch), ("combine", self.combine)):
            if missing := [name for name in required if not getattr(knobs, name)]:
                raise ValueError(f"{op} lacks {', '.join(missing)}")
        return self


R = TypeVar("R", bound=Record)


def read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object of a result or benchmark file, of a format that this version reads."""
    try:
        data = json.loads(read_text(path, MAX_FILE_MB), object_pairs_hook=_members)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Write it again with `epautotune tune`.") from None
    if not isinstance(data, dict) or "format" not in data:
        raise InputError(f'{path}: not an epautotune file, as it has no "format". Write one with `epautotune tune`.')
    if type(data["format"]) is not int:
        raise InputError(f'{path}: "format" is {json.dumps(data["format"])[:40]}, not a whole number. Write {FORMAT}.')
    if data["format"] != FORMAT:
        raise InputError(f"{path}: has format {data['format']!r}, and this version reads {FORMAT}. Upgrade epautotune.")
    return data


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    pairs = [(key.lower(), value) for key, value in pairs]
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has {json.dumps(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice")
    return members


def parse_record(kind: type[R], data: object, origin: object) -> R:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in [".".join(map(str, first["loc"]))] if part)
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{origin}: {where}{cause}. Correct the file or write it again.") from None


def load_result(path: str | os.PathLike[str]) -> Result:
    """Read a file written by `epautotune tune` or by the start-up hook."""
    data = read_document(path)
    if data.get("kind") == "benchmark":
        raise InputError(f"{path}: is a benchmark, not a result. Name a file written by `epautotune tune`.")
    return parse_record(Result, data, path)
