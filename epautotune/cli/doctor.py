"""`epautotune doctor`: what this node has and lacks, and with a CONFIG, one verified round trip on all ranks."""

import argparse
import contextlib
import os
import resource
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from epautotune.cli.options import add_config, add_nproc
from epautotune.cli.ranks import on_ranks
from epautotune.cluster.launch import Job, find_rank_environment
from epautotune.cluster.placement import node_name
from epautotune.cluster.processes import PARENT_VARIABLE
from epautotune.config.load import load_config
from epautotune.config.schema import Config
from epautotune.doctor.checks import check_node
from epautotune.doctor.node import read_devices, read_software
from epautotune.errors import InputError
from epautotune.reports.terminal import literal
from epautotune.transports.checks import Finding

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, optional=True)
    add_nproc(parser)


def run(args: argparse.Namespace) -> int:
    if args.config is None and (args.overrides or args.nproc):
        raise InputError("--set and --nproc are for the round trip, which needs a CONFIG. Name one, or leave them out.")
    place = find_rank_environment()
    backend = ""
    if args.config is not None:
        # In a job the ranks meet first, so that one which cannot read the config leaves nobody waiting.
        with contextlib.suppress(InputError) if place else contextlib.nullcontext():
            backend = load_config(args.config, args.overrides).deepep.backend
    code = 0
    # Once a node, and before the ranks meet, since that may be what fails. Ranks started here leave it to their parent.
    if place is None or (place.local_rank == 0 and PARENT_VARIABLE not in os.environ):
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        memlock_bytes = None if limit == resource.RLIM_INFINITY else limit
        findings = check_node(read_devices(), read_software(backend), os.environ, memlock_bytes)
        if place and place.rank:
            findings = [finding for finding in findings if finding.level != "ok"]
        code = _show(f"Node {node_name()}" + ("" if findings else ": all is well"), findings)
    return code if args.config is None else on_ranks(args, _check_job, use_gpu=False) or code


def _check_job(config: Config, job: Job) -> int:
    from epautotune.doctor.round_trip import placement_findings, round_trip_findings

    code = _show("Job" * (job.rank == 0), placement_findings(config, job))
    return _show("", round_trip_findings(config, job)) or code


def _show(heading: str, findings: Iterable[Finding]) -> int:
    """Print in one piece, so that nodes do not interleave, and return the exit code."""
    console, code = Console(), 0
    lines = [literal(heading, console, "bold")] if heading else []
    for finding in findings:
        level = Text(f"{finding.level:<8}", _STYLES[finding.level])
        lines.append(Text("  ") + level + literal(f"{finding.topic:<13}{finding.text}", console))
        if finding.remedy:
            lines.append(literal(f"{'':<23}{finding.remedy}", console, "dim"))
        code |= finding.level == "error"
    if lines:
        console.print(Text("\n").join(lines), soft_wrap=True)
    return code
