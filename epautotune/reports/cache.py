"""The listing of a cache folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from epautotune.reports.report import Report, Table, counted
from epautotune.results.cache import BAN_DAYS, Ban, Death, StepRecord
from epautotune.results.format import Knobs, Result
from epautotune.results.inventory import Item
from epautotune.results.summary import step_values, summarize

_KEY_FIELDS = ("backend", "gpu", "num_ranks", "num_tokens", "hidden", "num_experts", "top_k", "dtype", "fp8", "mode")
_VERDICT_FIELDS = ("num_sms", "kept_baseline", "gain", "step_choice", "step_gain")
_BAN_FIELDS = ("op", "knobs", "status", "cause", "expires_in_days", "suspect", "name")


def item_fields(item: Item) -> dict[str, Any]:
    """Describe a file with the same keys for every kind. What it does not state is None."""
    facts = {"id": item.id, "kind": item.kind, "state": item.state, "path": str(item.path)}
    found = (item.key or {}) | (getattr(item.record, "job", None) or {}) | _content(item)
    stated = {name: found.get(name) for name in (*_KEY_FIELDS, *_VERDICT_FIELDS, *_BAN_FIELDS)}
    return {**facts, "age_days": round(item.age_days, 3), **stated}


def _content(item: Item) -> dict[str, Any]:
    record = item.record
    if isinstance(record, Result):
        return summarize(record)
    if isinstance(record, StepRecord):
        points = dict(enumerate(record.steps.points if record.steps.final else ()))
        num_sms = getattr(points.get(record.winner), "num_sms", None)
        return {**step_values(record.steps), "num_sms": num_sms}
    expiry = {"expires_in_days": round(max(BAN_DAYS - item.age_days, 0), 3)}
    if isinstance(record, Ban):
        knobs = {name: value for name in Knobs.model_fields if (value := getattr(record, name))}
        return {**record.model_dump(include={"num_sms", "op", "status", "cause"}), "knobs": knobs, **expiry}
    return {"suspect": record.setting, **expiry} if isinstance(record, Death) else {}


def _age(days: float) -> str:
    return f"{days:.0f} d" if days >= 2 else f"{days * 24:.0f} h" if days * 24 >= 2 else f"{days * 1440:.0f} min"


def _gain(value: float | None) -> str:
    return "" if value is None else f"{value:+.1%}" if value else "none"


def _row(item: Item) -> list[str]:
    fields = item_fields(item)
    shape = "{num_ranks} ranks x {num_tokens} tokens, hidden {hidden}, top-{top_k} of {num_experts}".format(**fields)
    if fields["op"]:
        knobs = " ".join(f"{name}={value}" for name, value in fields["knobs"].items())
        holds = f"{fields['op']} {knobs}: {fields['status']}"
    else:
        holds = f"{fields['num_sms']} SMs" if fields["num_sms"] else fields["suspect"] or ""
    unsettled = fields["step_choice"] if fields["step_choice"] in ("comparing", "stopped") else ""
    figures = [_age(item.age_days), _gain(fields["gain"]), _gain(fields["step_gain"]) or unsettled]
    state = "" if item.state == "ok" else item.state
    return [item.id, state, fields["name"] or "", shape if item.key else "", str(fields["gpu"] or ""), holds, *figures]


def describe_cache(folder: Path, items: Sequence[Item]) -> Report:
    titles = {
        "entry": ("Entries", "Token counts are rounded up to a power of two. A gain is that of the transfers."),
        "steps": ("Choices in jobs' steps", "A job's next start tries its choice first, and must prove it again."),
        "ban": ("Bans", f"A ban expires after {BAN_DAYS} days."),
        "death": ("Starts that died on a tuned setting", f"After two in {BAN_DAYS} days, a job runs its own settings."),
        "journal": ("Journals of unfinished tunes", ""),
        "latest": ("Results of the latest starts", ""),
        "config": ("Configs for tuning apart from a job", ""),
        "mark": ("Marks of unfinished checks", ""),
    }
    header = ["id", "state", "name", "shape", "GPU", "settings", "age", "gain", "step gain"]
    rows = {kind: [_row(item) for item in items if item.kind == kind] for kind in titles}
    tables = [Table(title, header, rows[kind], caption, 6) for kind, (title, caption) in titles.items()]
    entries = len(rows["entry"])
    verdict = f"{entries:,} {'entry' if entries == 1 else 'entries'} and {counted(len(rows['ban']), 'ban')}."
    return Report(f"Cache in {folder}", verdict, tables=tables)
