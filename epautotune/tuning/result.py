"""From what a tune found to the fields of its result."""

from typing import Any

from epautotune.config.schema import Config
from epautotune.files import MB
from epautotune.results.format import Choice, Gain, RankTimes, Trial, Tuning, choice_fields, knobs_of
from epautotune.search.pick import edges, pick_point
from epautotune.search.problem import Outcome, Problem
from epautotune.search.statistic import estimate
from epautotune.space.settings import OPS, Pair, Setting
from epautotune.space.sizes import buffer_size
from epautotune.tuning.journal import Journal
from epautotune.tuning.supervisor import Supervisor
from epautotune.tuning.tuner import Findings, pair_of


def result_fields(
    found: Findings,
    supervisor: Supervisor,
    journal: Journal,
    config: Config,
    hosts: dict[int, str],
    seconds: dict[str, float],
) -> dict[str, Any]:
    """Everything but the winners themselves when there are none. `hosts` has the members' host names by rank."""
    search, target = config.deepep.search, supervisor.shop.target
    times_us = {setting: estimate(samples) for setting, samples in journal.samples.items()}
    times_us |= found.outcome.times_us if found.outcome else {}
    fields: dict[str, Any] = {
        "traffic": supervisor.shop.traffic,
        "trials": _trials(times_us, supervisor, journal),
        "notes": [*supervisor.notes],
        "tuning": Tuning(
            strategy=search.strategy,
            objective=search.objective,
            routing=search.routing,
            finished=found.stopped is None,
            max_sms=found.problem.max_sms if found.problem else None,
            candidates=len(supervisor.candidates),
            calls=supervisor.shop.calls,
            restarts=supervisor.restarts,
            seconds=seconds,
        ),
    }
    if found.winner is None or found.outcome is None or found.problem is None or found.challenger is None:
        return fields

    overlap_us = dict(found.overlap_us)
    if (test := found.overlap_confirmation) and test.rounds:
        overlap_us.setdefault(supervisor.space.default, sum(test.default_us.values()))

    def timed(pair: Pair, times: dict[Setting, float]) -> dict[str, Any]:
        described = choice_fields(target, pair) | {"overlap_us": overlap_us.get(pair)}
        if all(setting in times for setting in pair):
            dispatch_us, combine_us = (round(times[setting], 3) for setting in pair)
            described |= {"dispatch_us": dispatch_us, "combine_us": combine_us}
            described["time_us"] = round(dispatch_us + combine_us, 3)
        return described

    default, confirmed_us = supervisor.space.default, dict(times_us)
    if (test := found.confirmation) and test.rounds:
        for pair, by_op in ((found.challenger, test.winner_us), (default, test.default_us)):
            confirmed_us |= {setting: by_op[setting.op] for setting in pair}
        if found.winner != default:
            fields["gain"] = Gain(value=test.gain, low=test.low, high=test.high, rounds=test.rounds)
    fields["notes"] += _notes(found, found.problem, found.outcome, supervisor)
    return fields | {
        **timed(found.winner, confirmed_us),
        "default": Choice(**timed(default, confirmed_us)),
        "sm_curve": [Choice(**timed(pair_of(point), times_us)) for point in found.outcome.curve],
        "ranks": [
            RankTimes(rank=rank, host=host, samples_us=samples)
            for (rank, host), samples in zip(hosts.items(), found.by_rank_us, strict=True)
        ],
    }


def _trials(times_us: dict[Setting, float], supervisor: Supervisor, journal: Journal) -> list[Trial]:
    trials = []
    for setting in sorted({*times_us, *journal.failures, *supervisor.skipped}, key=lambda s: (OPS.index(s.op), s)):
        knobs = knobs_of(setting, supervisor.shop.target.backend)
        if setting in journal.failures:
            trials.append(journal.failures[setting])
        elif setting in supervisor.skipped:
            trials.append(Trial(op=setting.op, status="skipped", cause=supervisor.skipped[setting], **knobs))
        else:
            time_us, samples = round(times_us[setting], 3), len(journal.samples.get(setting, ()))
            trials.append(Trial(op=setting.op, status="ok", time_us=time_us, samples=samples, **knobs))
    return trials


def _notes(found: Findings, problem: Problem, outcome: Outcome, supervisor: Supervisor) -> list[str]:
    assert found.winner is not None
    notes, space, target = [], supervisor.space, supervisor.shop.target
    verdict = found.overlap_confirmation or found.confirmation
    if verdict and not verdict.better:
        saved = f"saved {verdict.gain:.1%}, which is within noise" if verdict.gain > 0 else "was no faster"
        notes.append(f"Timed again beside the default, the search's pick ({found.challenger}) {saved}.")
    elif test := found.overlap_confirmation:
        notes.append(
            f"With expert GEMMs beside the calls, the winner takes {test.gain:.1%} ({test.low:.1%} to {test.high:.1%}) "
            "less time than the default. That decided, not the transfer time."
        )
    if found.winner != space.default:
        notes += edges(problem, dict(zip(OPS, found.winner, strict=True)))
    best = pick_point(outcome.curve, None, problem.sm_tolerance)
    if best and outcome.pick and not problem.allows(best.num_sms) and best.time_us < outcome.pick.time_us:
        extra_mb = (buffer_size(target, pair_of(best)).total_bytes - buffer_size(target, found.winner).total_bytes) / MB
        notes.append(
            f"If nothing overlaps with the transfers, [deepep.search] max_sms = {best.num_sms} would take about "
            f"{1 - best.time_us / outcome.pick.time_us:.0%} off their time"
            + (f", for {extra_mb:,.0f} MB more Buffer." if extra_mb > 0 else ".")
        )
    for limit in ("free on the fullest GPU", "max_buffer_mb"):
        if dropped := {reason: settings for reason, settings in space.excluded.items() if limit in reason}:
            reason = min(dropped, key=lambda reason: buffer_size(target, dropped[reason][:1]).total_bytes)
            notes.append(f"{sum(map(len, dropped.values()))} candidates do not fit. For the smallest, {reason}.")
    if target.backend == "deepep-v2" and target.formula_sms is None:
        notes.append(f"DeepEP's formula for num_sms failed here, so the default is {space.default.num_sms} SMs.")
    return notes
