"""Building the `Result` of a start that tuned, or that tuned nothing."""

import dataclasses
import datetime
from typing import Any

from epautotune.config.schema import Config
from epautotune.files import MB
from epautotune.results.format import FORMAT, Choice, Gain, RankTimes, Result, Trial, noise_warnings
from epautotune.search.pick import edges, pick_of
from epautotune.space.settings import OPS, Pair, Setting
from epautotune.space.target import Target
from epautotune.tuning.group import TuningGroup
from epautotune.tuning.tuner import Findings, pair_of


def build_result(
    group: TuningGroup, target: Target, config: Config, found: Findings | None = None, key: dict[str, Any] | None = None
) -> Result:
    """Describe the settings that the job gets: the winner in `found`, or else its baseline."""
    found, baseline = found or Findings(), target.untuned(config.deepep)
    pair, test = found.winner or baseline, found.confirmation
    confirmed_us, overlap_us, gain = found.soaked_us | found.times_us, dict(found.overlap_us), None
    if found.overlap_confirmation and found.overlap_confirmation.rounds:
        overlap_us.setdefault(baseline, sum(found.overlap_confirmation.default_us.values()))
    if found.winner and found.challenger and test and test.rounds:
        for side, by_op in ((found.challenger, test.winner_us), (baseline, test.default_us)):
            confirmed_us |= {setting: by_op[setting.op] for setting in side}
        gain = Gain(value=test.gain, low=test.low, high=test.high, rounds=test.rounds) if pair != baseline else None
    ranks = [
        RankTimes(rank=rank, host=host, samples_us=samples_us)
        for (rank, host), samples_us in zip(group.nodes.items(), found.by_rank_us, strict=False)
    ]
    warnings = [*found.warnings, *_inconclusive(found), *noise_warnings(ranks)]
    unfinished = [f"Tuning did not finish: {found.stopped}"] if found.stopped else []
    curve = found.outcome.curve if found.outcome and found.winner else ()

    def timed(side: Pair, times_us: dict[Setting, float]) -> Choice:
        return Choice.of(target, side, times_us if found.winner else {}, overlap_us.get(side))

    return Result(
        **dict(timed(pair, confirmed_us)),
        format=FORMAT,
        backend=target.transport.name,
        source="tuned" if found.winner else "default",
        created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        workload=target.workload,
        environment=group.environment.model_copy(update={"num_nodes": target.num_nodes}),
        options=dict(target.options) or None,
        num_qps_per_rank=target.size(pair).num_qps or None,
        default=timed(target.default(config.deepep), confirmed_us) if found.winner else None,
        baseline=timed(baseline, confirmed_us),
        baseline_source=group.baseline_source if target.baseline else "default",
        gain=gain,
        traffic=found.traffic,
        tuning=found.tuning
        if group.routing is None or not found.tuning
        else found.tuning.model_copy(update={"routing": "observed"}),
        notes=[*warnings, *found.notes, *_notes(found, target), *unfinished],
        warnings=warnings,
        sm_curve=[timed(pair_of(point), found.times_us) for point in curve],
        finalists=[timed(finalist, confirmed_us) for finalist in found.finalists if found.winner],
        home=timed(found.home, confirmed_us) if found.winner and found.home else None,
        ranks=ranks,
        trials=sorted(found.trials, key=lambda trial: _order(trial, target)),
        key=key if found.winner else None,
    )


def _order(trial: Trial, target: Target) -> tuple[int, Setting]:
    return OPS.index(trial.op), trial.setting(trial.op, target.transport)


def _inconclusive(found: Findings) -> list[str]:
    verdict = found.overlap_confirmation or found.confirmation
    if not found.winner or not verdict or verdict.better or found.finalists:
        return []
    saved = f"saved {verdict.gain:.1%}, which is within noise" if verdict.gain > 0 else "was no faster"
    return [f"Timed again beside the baseline, the search's pick ({found.challenger}) {saved}."]


def _notes(found: Findings, target: Target) -> list[str]:
    problem, outcome, notes = found.problem, found.outcome, []
    if not (found.winner and problem and outcome):
        return []
    if (test := found.overlap_confirmation) and test.better:
        notes.append(
            f"With expert GEMMs beside the calls, the winner takes {test.gain:.1%} ({test.low:.1%} to {test.high:.1%}) "
            "less time than the baseline. That decided, not the transfer time."
        )
    if found.winner != Pair(*problem.default.values()):
        notes += edges(problem, dict(zip(OPS, found.winner, strict=True)), target.transport.search_key)
    best = pick_of(dataclasses.replace(problem, max_sms=None), outcome.times_us)
    if found.finalists:  # which reach beyond the cap, and of which the steps may choose another
        return [f"For the transfer pick: {note}" for note in notes]
    if best and outcome.pick and not problem.allows(best.num_sms) and best.time_us < outcome.pick.time_us:
        extra_mb = (target.size(pair_of(best)).total_bytes - target.size(found.winner).total_bytes) / MB
        notes.append(
            f"If nothing overlaps with the transfers, [deepep.search] max_sms = {best.num_sms} would take about "
            f"{1 - best.time_us / outcome.pick.time_us:.0%} off their time"
            + (f", for {extra_mb:,.0f} MB more Buffer." if extra_mb > 0 else ".")
        )
    elif problem.costly and outcome.pick and (fewer := [p for p in outcome.curve if p.num_sms < outcome.pick.num_sms]):
        more = [s.num_sms for op in OPS for s in problem.candidates[op] if s.num_sms > outcome.pick.num_sms]
        if more and not problem.allows(min(more)) and outcome.pick.time_us < fewer[-1].time_us:
            notes.append(
                f"Transfers were still getting faster at {outcome.pick.num_sms} SMs. If nothing overlaps with them, "
                "raise [deepep.search] max_sms to have more tried."
            )
    return notes
