"""Refuses a job's arguments, config or group size once, before the sbatch scripts start its ranks.

python -m epautotune.cli.preflight HOST,HOST,... RANKS_PER_NODE COMMAND CONFIG [ARG...]
"""

import argparse
import sys
from collections.abc import Sequence

from epautotune.cli.main import main
from epautotune.cluster.placement import check_group, group_size, nvlink_domain
from epautotune.config.load import load_config
from epautotune.config.schema import Config
from epautotune.results.format import load_result
from epautotune.space.target import Placement
from epautotune.transports.registry import PLAIN, choose_transport


def first_gpu() -> tuple[str, list[str | None]]:
    """Return this node's GPU model and NVLink domain. Only its own can be read, and the other nodes are of its kind."""
    import torch

    if not torch.cuda.is_available():
        return "", []
    return torch.cuda.get_device_name(0), [nvlink_domain(str(torch.cuda.get_device_properties(0).uuid))]


def check_job(config: Config, nodes: Sequence[str], ranks_per_node: int) -> None:
    hosts = [host for host in nodes for _ in range(ranks_per_node)]
    size = group_size(config, len(hosts))
    gpu, domains = ("", []) if config.deepep.backend == PLAIN.name else first_gpu()
    transport, release = choose_transport(config.deepep.backend, bool(gpu), size)
    check_group(config, size, transport, release, gpu)
    for first in range(0, len(hosts), size):
        placement = Placement(range(first, first + size), hosts[first : first + size], domains)
        transport.options_on(placement, release, transport.stated_options(config.deepep), {})


def _check(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    if args.command != "tune" and (result := getattr(args, "result", None) or config.deepep.result):
        load_result(result)
    check_job(config, sys.argv[1].split(","), int(sys.argv[2]))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[3:], _check))
