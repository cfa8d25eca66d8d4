"""Where V1 can run. Each run of 8 ranks maps each other's memory: on one host, or as fabric memory across hosts."""

import inspect

from epautotune.errors import InputError
from epautotune.space.target import NVLINK_DOMAIN, Placement
from epautotune.transports.installed import Installed
from epautotune.transports.wrapping import pristine

FABRIC = "use_fabric"
_OTHERWISE = 'or set [deepep] backend = "deepep-v2" or "torch".'
_UPGRADE = "Install DeepEP at commit 9249c25 or later, or its hybrid-ep branch"
_ONE_HOST = f"Make expert parallelism the innermost dimension on nodes of {NVLINK_DOMAIN} GPUs"


def fabric_keyword(installed: Installed) -> str | None:
    """Name the argument of `Buffer` that turns fabric memory on. Before 2.0, `allow_mnnvl` only concerns NVSHMEM."""
    if FABRIC in inspect.signature(pristine(installed.module.Buffer).__init__).parameters:
        return FABRIC
    return "allow_mnnvl" if installed.release == "2.1" else None


def uses_fabric(placement: Placement, stated: bool | None, offered: bool) -> bool:
    """Decide on fabric memory, or refuse the group. Hosts whose domain is unknown are taken to share one."""
    ranks, hosts, domains = placement
    runs = (slice(start, start + NVLINK_DOMAIN) for start in range(0, len(ranks), NVLINK_DOMAIN))
    if (run := next((run for run in runs if len(set(hosts[run])) > 1), None)) is None:
        if stated and not offered:
            raise InputError(f"[deepep] use_fabric is set, and this DeepEP has no fabric memory. {_UPGRADE}.")
        return bool(stated)
    known = set(domains) - {None}
    if len(ranks) > NVLINK_DOMAIN:
        why, remedy = f"with fabric memory it is tuned for at most {NVLINK_DOMAIN} ranks", _ONE_HOST
    elif "" in known or len(known) > 1:
        why = "these hosts share no NVLink domain"
        remedy = f"{_ONE_HOST}, or ask for hosts with one ClusterUUID and CliqueId in `nvidia-smi -q`"
    elif not offered:
        why, remedy = "this DeepEP has no fabric memory, with which hosts of one NVLink domain can do that", _UPGRADE
    elif stated is False:
        why, remedy = "[deepep] use_fabric is false", "Remove that if the hosts share an NVLink domain"
    else:
        return True
    raise InputError(
        f"ranks {', '.join(map(str, ranks[run]))} of an expert-parallel group are spread over the hosts "
        f"{', '.join(dict.fromkeys(hosts[run]))}. In DeepEP V1 each run of {NVLINK_DOMAIN} group ranks maps each "
        f"other's memory, and {why}. {remedy}, {_OTHERWISE}"
    )
