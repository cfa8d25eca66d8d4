"""Beginning a comparison in the job's steps, on what an earlier start of the same job chose if there was one."""

import functools

import torch.distributed as dist

from epautotune.config.schema import Config
from epautotune.results.cache import digest_of
from epautotune.results.format import Steps
from epautotune.results.steps import command_line, with_choice
from epautotune.steps.board import Board
from epautotune.steps.decider import Decider, Job
from epautotune.steps.lead import GroupLead
from epautotune.steps.stepper import Stepper
from epautotune.tuning.decide import Decision
from epautotune.tuning.group import TuningGroup


def start_steps(
    decision: Decision, group: TuningGroup, config: Config, board: Board, decides: bool, first_step: int = 0
) -> Stepper:
    """Make this rank's stepper. Collective over the tuning group, whose lead alone may decide.

    Groups that decide for themselves share the `board`, which only each one's lead needs.
    """
    tuned, cache, decider, earlier = decision.result, decision.cache, None, None
    max_steps = config.deepep.search.max_steps
    if cache:
        command = digest_of([command_line(), dist.get_world_size() if dist.is_initialized() else 1, tuned.untried])
        records = [record for record in cache.step_records(command) if record.fits(tuned)]
        if records and records[0].settles(max_steps) and not records[0].steps.stopped:
            earlier = records[0].winner, records[0].steps.model_dump_json()
        if decides:
            decider = Decider(tuned, Job(cache, command, records, max_steps), board, group.device, first_step)
    earlier = group.channel.broadcast(earlier)
    result = with_choice(tuned, earlier[0], Steps.model_validate_json(earlier[1])) if earlier else tuned
    ranks = dist.get_process_group_ranks(group.process_group) if group.process_group else [group.channel.rank]
    first = group.channel.members[0] if group.channel.members[0] in ranks else min(ranks)
    lead = GroupLead(board, decider, first_step) if first == group.channel.rank else None
    save = functools.partial(cache.save_latest, path=config.deepep.save_to) if cache else lambda result: None
    return Stepper(tuned, result, dist.PrefixStore(f"steps/{first}", group.channel.store), group.device, lead, save)
