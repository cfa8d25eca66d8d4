"""Telling the user what a start has decided, what that is worth, and where it is saved."""

from epautotune.config.schema import Config, is_disabled
from epautotune.config.sizes import assumed_tokens, how_to_state, remarks
from epautotune.log import logger
from epautotune.reports.report import counted
from epautotune.results.format import Result
from epautotune.results.steps import describe
from epautotune.tuning.decide import Decision
from epautotune.tuning.group import TuningGroup


def announce_sizes(config: Config, group: TuningGroup, own_group: bool = False) -> None:
    """On the first lead: log the sizes that are defaults. `own_group` says that the caller chose the ranks."""
    if not (group.first and group.channel.leads):
        return
    for remark in remarks(config):
        logger.warning("%s: %s", config.origin, remark)
    all_ranks = not (own_group or config.parallelism.expert_parallel_degree)
    if advice := how_to_state(config, all_ranks):
        ranks = all_ranks and f"an expert-parallel group of {counted(group.target.workload.num_ranks, 'rank')}"
        sizes = " and ".join(size for size in (ranks, assumed_tokens(config)) if size)
        logger.info("%s: assumed %s. %s", config.origin, sizes, advice)


def announce(decision: Decision, config: Config, group: TuningGroup, steps: bool = False) -> None:
    """On the lead: save the result and log it. `steps` says that its finalists will take turns."""
    if decision.cache is None:
        return
    result, path, asked = decision.result, decision.path, config.deepep.save_to if group.first else None
    if config.deepep.share_gpu:
        logger.warning("ranks share one GPU, so this run checks correctness only and its timings mean nothing")
    if asked or (path is None and not config.deepep.share_gpu):
        path = decision.cache.save_latest(result, asked)
    for warning in result.warnings:
        logger.warning("%s", warning)
    where = path or "not saved"
    logger.info("source=%s backend=%s: %s. %s (%s)", result.source, result.backend, result.pair, _worth(result), where)
    if steps and (counts := sorted({pair.num_sms for pair in result.untried})):
        logger.info("trying %s SMs in the job's own steps", ", ".join(map(str, counts)))
    stepping, own = config.deepep.search.objective == "step" and result.source != "file", result.reference
    if stepping and own and not result.transport.switches_freely(own.pair, result.pair):
        logger.info(
            "steps are not compared: the winners' %s differs from the job's own, so each turn would reallocate the "
            "buffer. To compare SM counts in steps, give the job the winners' values (`epautotune export`)",
            " or ".join(result.transport.reallocating),
        )


def _worth(result: Result) -> str:
    if result.steps:
        return describe(result.steps).removesuffix(".")
    if result.source == "default":
        return "Not tuned, as EPAUTOTUNE_DISABLE is set" if is_disabled() else "Not tuned"
    if result.kept_baseline and result.finalists:
        return "No transfer is faster than the baseline's"
    if result.kept_baseline:
        return "No gain: nothing was confirmed to beat the baseline, which is kept"
    if result.gain is None or result.reference is None:
        return "Not compared with a baseline"
    gain, change = result.gain, "less" if result.gain.value >= 0 else "more"
    return (
        f"Transfers take {abs(gain.value):.1%} {change} time than with "
        f"the baseline's {result.reference.pair.num_sms} SMs, a gain between {gain.low:.1%} and {gain.high:.1%}"
    )
