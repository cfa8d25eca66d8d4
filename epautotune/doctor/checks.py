"""Findings about a node: its GPUs, NVLink, RDMA NICs, software and environment variables."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from epautotune.cluster.placement import Port, gpu_fabric, port_kinds
from epautotune.doctor.node import CHECKS, Devices
from epautotune.reports.report import counted, listed
from epautotune.transports.checks import UNSET, Finding, Software, error, ok, warning
from epautotune.transports.installed import LOW_LATENCY
from epautotune.transports.registry import TRANSPORTS

MIN_MEMLOCK_BYTES = 2**30
_NIC_LISTS = ["NCCL_IB_HCA", *(checks.nic_list for checks in CHECKS.values() if checks.nic_list)]


def check_node(
    devices: Devices, software: Software, env: Mapping[str, str], memlock_bytes: int | None
) -> list[Finding]:
    """Return all findings, in the order in which they are shown. `memlock_bytes` is None when unlimited."""
    hardware = [
        *check_gpus(devices, software.visible_gpus),
        *check_nvlink(devices),
        *check_rdma(devices, memlock_bytes, env),
    ]
    return [*hardware, *check_software(software, devices), *check_variables(env, devices)]


def check_gpus(devices: Devices, visible_gpus: int) -> Iterator[Finding]:
    gpus = devices.gpus
    if devices.nvml_failure:
        remedy = "Ask for GPUs in the allocation. If it has them, have the driver checked."
        yield warning("GPUs", f"the driver's NVML fails ({devices.nvml_failure})", remedy)
    elif not gpus and visible_gpus:
        remedy = "Add libnvidia-ml.so.1's folder to LD_LIBRARY_PATH to have compute mode and NVLink checked."
        yield warning("GPUs", f"torch sees {visible_gpus}, but NVML shows none or is missing", remedy)
    elif not gpus:
        yield warning("GPUs", "none found", "Run doctor on a GPU node. Here, only the torch back end works.")
    if not gpus:
        return
    models = Counter(gpu.name for gpu in gpus)
    found = f"{listed(f'{count} x {name}' for name, count in models.items())}, driver {gpus[0].driver}"
    yield ok("GPUs", found) if len(models) == 1 else warning("GPUs", found, "Keep each group on one model of GPU.")
    if restricted := [gpu for gpu in gpus if gpu.restriction]:
        yield warning(
            "Compute mode",
            f"{restricted[0].restriction} on GPU {listed(gpu.index for gpu in restricted)}, where a trial cannot "
            "run in a child process beside its rank",
            "Have it set with `nvidia-smi -c DEFAULT`, or set [deepep] isolate = false.",
        )
    else:
        yield ok("Compute mode", "several processes may share a GPU")
    if sliced := [gpu.index for gpu in gpus if gpu.mig]:
        yield error("GPUs", f"MIG is on for GPU {listed(sliced)}, and slices have no NVLink", "Ask for whole GPUs.")
    if visible_gpus == 1:
        yield warning(
            "GPUs",
            "this process sees one GPU, and DeepEP must see its peers to open their memory",
            "Use --gpus-per-node, not --gpus-per-task, and do not narrow CUDA_VISIBLE_DEVICES for each rank.",
        )


def check_nvlink(devices: Devices) -> Iterator[Finding]:
    if len(devices.gpus) < 2:
        return
    apart = [f"{one}-{other}" for (one, other), joined in devices.peers.items() if not joined]
    if not devices.peers:
        yield warning("NVLink", "the topology cannot be read", "Look for NV in every cell of `nvidia-smi topo -m`.")
    elif apart:
        yield warning(
            "NVLink",
            f"{len(apart)} of {len(devices.peers)} GPU pairs have none, such as {listed(apart[:3])}",
            "Keep each group on GPUs that NVLink joins. On NVSwitch machines, check that nvidia-fabricmanager runs.",
        )
    else:
        gbs = devices.links().nvl_gbs
        yield ok("NVLink", f"joins all {len(devices.gpus)} GPUs{f', {gbs:.0f} GB/s each way per GPU' if gbs else ''}")
    if domains := sorted({gpu.domain for gpu in devices.gpus if gpu.domain}):
        text = f"belongs to the domain {listed(domains)}, which may span hosts"
        remedy = "Groups across hosts need nvidia-imex. In a container, mount /dev/nvidia-caps-imex-channels."
        yield ok("NVLink", text) if devices.imex else warning("NVLink", f"{text}, but has no IMEX channel", remedy)
    most = max(len(gpu.nvlinks_gbs) for gpu in devices.gpus)
    if short := [gpu.index for gpu in devices.gpus if len(gpu.nvlinks_gbs) < most]:
        remedy = "See `nvidia-smi nvlink -s`, and have the node checked or leave it out."
        yield warning("NVLink", f"GPU {listed(short)}: fewer active links than the others' {most}", remedy)


def _named_alike(ports: Sequence[Port], env: Mapping[str, str]) -> bool:
    """Tell whether the job names its NICs, and those are of one kind."""
    lists = [env[name] for name in _NIC_LISTS if env.get(name)]
    chosen = (  # a list that begins with ^ excludes
        [port for port in ports if any(_named(value, [port.device]).values()) != value.startswith("^")]
        for value in lists
    )
    return {len(port_kinds(own)) for own in chosen} == {1}


def check_rdma(devices: Devices, memlock_bytes: int | None, env: Mapping[str, str]) -> Iterator[Finding]:
    active, gpus = devices.active_ports, len(devices.gpus)
    switches = listed(port.device for port in devices.switch_ports) if devices.switch_ports else ""
    switches = switches and f"; not NICs, as they manage the NVSwitches: {switches}"
    if not active:
        text = f"none of {counted(len(devices.ports), 'port')} is active" if devices.ports else "no devices"
        needs = "".join(checks.without_rdma for checks in CHECKS.values())
        remedy = f"One node needs none.{needs} For more, use nodes with InfiniBand, RoCE or EFA, and check `ibstat`."
        yield warning("RDMA", text + switches, remedy)
        return
    kinds = port_kinds(active)
    down = [port.device for port in devices.ports if not port.active]
    found = listed(f"{count} x {gbits:g} Gb/s {layer}" for (gbits, layer), count in kinds.items())
    found += f", {gbs:.3g} GB/s each way per GPU" if gpus and (gbs := devices.links().rdma_gbs) else ""
    found += (f"; down: {listed(down)}" if down else "") + switches
    if len(kinds) > 1 and not _named_alike(active, env):
        remedy = f"Name the NICs of the GPU fabric in {listed(_NIC_LISTS)}, so that the others go unused."
        yield warning("RDMA", f"ports differ: {found}", remedy)
    else:
        yield ok("RDMA", found)
    # A port for storage does not make up for one of the fabric's that is down.
    if (usable := gpu_fabric(active)[0] if down else kinds.total()) < gpus:
        remedy = "Expect less bandwidth across nodes than DeepEP publishes, or have the missing ports brought up."
        yield warning("RDMA", f"{gpus} GPUs share {counted(usable, 'active port')}", remedy)
    if not devices.verbs:
        remedy = "In a container, mount /dev/infiniband. Otherwise have the ib_uverbs module loaded."
        yield warning("RDMA", "/dev/infiniband has no uverbs files, so the NICs cannot be opened", remedy)
    if memlock_bytes is not None and memlock_bytes < MIN_MEMLOCK_BYTES:
        remedy = "Run `ulimit -l unlimited` before the job, or pass --propagate=NONE to srun."
        yield warning("RDMA", f"locked memory is limited to {memlock_bytes // 1024} KB", remedy)


_BUILD = "Build DeepEP from github.com/deepseek-ai/DeepEP with this Python, torch and CUDA"
_IMPORT_REMEDIES = {
    r"No module named 'deep_ep'": f'{_BUILD}. Until then, backend = "torch" works.',
    r"No module named 'deep_ep(_cpp|\._C)'": (
        "Python found DeepEP's source without its compiled part. Leave the source folder, or install it again."
    ),
    r"stand-in for DeepEP": "Tune it with its own benchmarks. Under `epautotune run` a job keeps its own settings.",
    r"not DeepSeek's": f"Uninstall that package. {_BUILD}.",
    **{pattern: remedy for checks in CHECKS.values() for pattern, remedy in checks.import_remedies.items()},
    r"undefined symbol": "DeepEP was built against another torch or CUDA. Build it again in this environment.",
    r"libcu\w+\.so": "Use a node with the NVIDIA driver, and the CUDA version that DeepEP was built with.",
}


def check_software(software: Software, devices: Devices) -> Iterator[Finding]:
    if not software.torch:
        yield error("torch", f"cannot be imported ({software.failure})", "Install torch again in this environment.")
        return
    cuda = f"for CUDA {software.cuda}" if software.cuda else "without CUDA"
    if devices.gpus and not software.visible_gpus:
        remedy = "Install a torch built for a CUDA that this driver supports, and check CUDA_VISIBLE_DEVICES."
        yield error("torch", f"{software.torch}, {cuda}, sees none of the {len(devices.gpus)} GPUs", remedy)
    else:
        yield ok("torch", f"{software.torch}, {cuda}")
    if untuned := [*software.untuned, *[LOW_LATENCY] * software.low_latency]:
        yield ok("Not tuned", f"{listed(untuned)}: installed, and left on a job's own settings if it uses that")
    if not software.release:
        remedies = (remedy for pattern, remedy in _IMPORT_REMEDIES.items() if re.search(pattern, software.failure))
        level = error if software.visible_gpus else warning
        yield level("DeepEP", f"cannot be used ({software.failure})", next(remedies, f"{_BUILD}."))
        return
    titles = " and ".join(TRANSPORTS[name].title for name in software.transports)
    yield ok("DeepEP", f"release {software.release} with {titles}, build {software.build}, in {software.location}")
    for name, facts in software.transports.items():
        yield from CHECKS[name].findings(software, devices, **facts)


_SWITCHES = {
    "CUDA_LAUNCH_BLOCKING": "makes every launch wait, which ruins timings",
    "NCCL_P2P_DISABLE": "keeps NCCL off NVLink",
    "NCCL_IB_DISABLE": "keeps NCCL off InfiniBand and RoCE",
}
_NICS = ["NCCL_IB_HCA", *(name for checks in CHECKS.values() for name in checks.nic_variables)]
_INTERFACES = ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"]
_INTERFACES += [name for checks in CHECKS.values() for name in checks.interface_variables]


def _named(value: str, devices: Sequence[str]) -> dict[str, list[str]]:
    """Return the devices that each `name[:port]` entry of a list names: by prefix, or exactly after `=`."""
    exact = value.removeprefix("^").startswith("=")
    entries = filter(None, (entry.strip().partition(":")[0] for entry in value.lstrip("^=").split(",")))
    return {entry: [one for one in devices if (one == entry if exact else one.startswith(entry))] for entry in entries}


def _suspicious(env: Mapping[str, str], devices: Devices) -> Iterator[tuple[str, str, str]]:
    unwanted = {name: (effect, UNSET) for name, effect in _SWITCHES.items()}
    if devices.only_infiniband:
        roce = ["NCCL_IB_TC", *(name for checks in CHECKS.values() for name in checks.roce_variables)]
        unwanted |= dict.fromkeys(roce, ("is for RoCE, and has crashed the start-up on InfiniBand", "Unset it."))
    if env.get("NCCL_GIN_TYPE") == "5" and env.get("NCCL_SYM_GIN_KERNELS_ENABLE") != "0":
        effect = "alone is reported to fail on EFA with `GIN strong signals are required`"
        unwanted["NCCL_GIN_TYPE"] = effect, "Set NCCL_SYM_GIN_KERNELS_ENABLE=0 too."
    for checks in CHECKS.values():
        unwanted |= checks.variables(devices)
    for name, (effect, remedy) in unwanted.items():
        if env.get(name) and (env[name], remedy) != ("0", UNSET):  # 0 turns a switch off
            yield name, effect, remedy
    nics = [port.device for port in devices.active_ports]
    for names, present, kind in ((_NICS, nics, "active RDMA device"), (_INTERFACES, devices.interfaces, "interface")):
        for name in names:
            value = env.get(name, "")
            missing = [entry for entry, found in _named(value, present).items() if not found and value[0] != "^"]
            switches = [port.device for port in devices.switch_ports if port.device in missing]
            if missing:
                remedy = f"Choose from {listed(present)}." if present else "Unset it on this machine."
                why = "which only manage the NVSwitches" if switches else f"and this node has no such {kind}"
                yield name, f"names {listed(switches or missing)}, {why}", remedy


def check_variables(env: Mapping[str, str], devices: Devices) -> list[Finding]:
    found = [warning("Variables", f"{name}={env[name]} {text}", fix) for name, text, fix in _suspicious(env, devices)]
    return found or [ok("Variables", "none is suspicious")]
