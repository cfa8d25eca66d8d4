"""Running a command's body on every rank: of the job found under torchrun or srun, or of one started here."""

import argparse
import re
from collections.abc import Callable

from epautotune.cluster.launch import Job, RankEnvironment, find_rank_environment, launch_local
from epautotune.cluster.placement import check_group, group_size
from epautotune.cluster.processes import die_with_parent
from epautotune.config.load import load_config
from epautotune.config.schema import Config
from epautotune.errors import EpautotuneError, InputError
from epautotune.files import check_writable
from epautotune.log import logger
from epautotune.results.format import refuse_newer
from epautotune.transports.registry import PLAIN, choose_transport, releases_for

Body = Callable[[Config, Job], int]


def on_ranks(args: argparse.Namespace, body: Body, use_gpu: bool = True) -> int:
    """Run `body` on each rank. `use_gpu=False` makes no CUDA context, for a body whose children do the work."""
    die_with_parent()
    place = find_rank_environment()
    if place is None:
        config = load_config(args.config, args.overrides)
        nproc = args.nproc or config.parallelism.expert_parallel_degree or _gpu_count() or 1
        _refuse_early(config, group_size(config, nproc))
        if nproc > 1:
            return launch_local(args.argv, nproc)
        place = RankEnvironment(0, 1, 0, 1)
    elif place.rank == 0 and args.nproc not in (None, place.world_size, place.local_size):
        logger.warning("--nproc %d is ignored, as the launcher started %d rank(s)", args.nproc, place.world_size)
    return _run(args, body, place, use_gpu)


def check_outputs(*paths: str | None) -> None:
    """Stop all ranks before the work if rank 0 could not write what comes of it."""
    from epautotune.cluster.channel import open_channel

    with open_channel() as channel:
        for path in paths:
            if path is not None and channel.leads:
                check_writable(path)
                refuse_newer(path)
        channel.barrier()


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def _refuse_early(config: Config, num_ranks: int) -> None:
    """Spare the user the start of ranks that would only refuse the shape."""
    # What `auto` picks depends on the ranks' devices, so only the limits that all transports share apply to it.
    asked = PLAIN.name if config.deepep.backend == "auto" else config.deepep.backend
    check_group(config, num_ranks, PLAIN)
    try:
        for release in releases_for(asked):
            check_group(config, num_ranks, *choose_transport(asked, True, num_ranks, release))
    except InputError:
        # Only a shape that some release refuses is worth the seconds that importing deep_ep takes.
        check_group(config, num_ranks, *choose_transport(asked, True, num_ranks))


def _run(args: argparse.Namespace, body: Body, place: RankEnvironment, use_gpu: bool) -> int:
    import torch

    from epautotune.cluster.channel import Notices, Relayed
    from epautotune.cluster.job import destroy, join
    from epautotune.hook import shutdown

    try:
        config, job = join(place, lambda: load_config(args.config, args.overrides))
        if use_gpu and job.device.type == "cuda":
            torch.cuda.set_device(job.device)
        code = body(config, job)
    except EpautotuneError as error:
        # No clean-up: it is collective, and the other ranks may never get there.
        message = re.sub(r"^on rank \d+: ", "", str(error))  # most strike all, and one copy reads better than 160
        if (isinstance(error, Relayed) and place.local_rank != 0) or not Notices("reported").is_first(message):
            return error.exit_code
        raise
    shutdown()
    destroy()
    return code
