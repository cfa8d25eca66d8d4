"""The listing of a cache folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from epautotune.reports.report import Report, Table, counted
from epautotune.results.cache import BAN_DAYS, Ban
from epautotune.results.format import Knobs, Result
from epautotune.results.inventory import Item
from epautotune.results.steps import StepRecord, step_values

_KEY_FIELDS = ("backend", "gpu", "num_ranks", "num_tokens", "hidden", "num_experts", "top_k", "dtype", "fp8", "mode")


def item_fields(item: Item) -> dict[str, Any]:
    """Describe a file with the same keys for every kind. What it does not state is None."""
    key, record = item.key or {}, item.record
    result, ban = record if isinstance(record, Result) else None, record if isinstance(record, Ban) else None
    knobs = ban.model_dump(exclude_none=True) if ban else {}
    steps = record.steps if isinstance(record, Result | StepRecord) else None
    answer = step_values(steps, bool(result and result.finalists))
    return {
        "id": item.id,
        "kind": item.kind,
        "state": item.state,
        "path": str(item.path),
        "age_days": round(item.age_days, 3),
        **{name: key.get(name) for name in _KEY_FIELDS},
        "num_sms": _num_sms(item),
        "kept_baseline": result.kept_baseline if result else None,
        "gain": result.gain.value if result and result.gain and not result.kept_baseline else None,
        "step_choice": answer["step_choice"],
        "step_gain": answer["step_gain"] if steps and steps.final else None,
        "op": ban.op if ban else None,
        "knobs": {name: value for name, value in knobs.items() if name in Knobs.model_fields and value}
        if ban
        else None,
        "status": ban.status if ban else None,
        "cause": ban.cause if ban else None,
        "expires_in_days": round(max(BAN_DAYS - item.age_days, 0), 3) if ban else None,
    }


def _num_sms(item: Item) -> int | None:
    if isinstance(record := item.record, StepRecord):
        points = record.steps.points if record.steps.final else []
        return points[record.winner].num_sms if record.winner < len(points) else None
    return record.pair.num_sms if isinstance(record, Result) else record.num_sms if record else None


def _age(days: float) -> str:
    return f"{days:.0f} d" if days >= 2 else f"{days * 24:.0f} h" if days * 24 >= 2 else f"{days * 1440:.0f} min"


def _row(item: Item) -> list[str]:
    fields = item_fields(item)
    shape = "{num_ranks} ranks x {num_tokens} tokens, hidden {hidden}, top-{top_k} of {num_experts}".format(**fields)
    if fields["op"]:
        knobs = " ".join(f"{name}={value}" for name, value in fields["knobs"].items())
        holds = f"{fields['op']} {knobs}: {fields['status']}"
    else:
        holds = f"{fields['num_sms']} SMs" if fields["num_sms"] else ""
    gain = "none" if fields["kept_baseline"] else "" if fields["gain"] is None else f"{fields['gain']:+.1%}"
    step_gain = {"final": "none", "comparing": "comparing", "stopped": "stopped"}.get(fields["step_choice"], "")
    step_gain = f"{fields['step_gain']:+.1%}" if fields["step_gain"] else step_gain
    state = "" if item.state == "ok" else item.state
    figures = [_age(item.age_days), gain, step_gain]
    return [item.id, state, shape if item.key else "", str(fields["gpu"] or ""), holds, *figures]


def describe_cache(folder: Path, items: Sequence[Item]) -> Report:
    titles = {
        "entry": (
            "Entries",
            "Token counts are rounded up to a power of two. A gain is the transfers', over the baseline.",
        ),
        "steps": ("Choices in jobs' steps", "Remove one to have its job compare again."),
        "ban": ("Bans", f"A ban expires after {BAN_DAYS} days."),
        "journal": ("Journals of unfinished tunes", ""),
        "latest": ("Results of the latest starts", ""),
        "config": ("Configs for tuning apart from a job", ""),
        "mark": ("Marks of unfinished checks", ""),
    }
    header = ["id", "state", "shape", "GPU", "settings", "age", "gain", "step gain"]
    rows = {kind: [_row(item) for item in items if item.kind == kind] for kind in titles}
    tables = [Table(title, header, rows[kind], caption, 5) for kind, (title, caption) in titles.items() if rows[kind]]
    entries = len(rows["entry"])
    verdict = f"{entries:,} {'entry' if entries == 1 else 'entries'} and {counted(len(rows['ban']), 'ban')}."
    return Report(f"Cache in {folder}", verdict, tables=[table.without_empty_columns() for table in tables])
