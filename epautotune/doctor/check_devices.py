"""Findings about a node's GPUs, NVLink and RDMA NICs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from epautotune.cluster.placement import Port, gpu_fabric, port_kinds
from epautotune.doctor.check_variables import selects
from epautotune.doctor.devices import Devices
from epautotune.doctor.software import CHECKS
from epautotune.reports.report import counted, listed
from epautotune.transports.checks import Finding, error, ok, warning

MIN_MEMLOCK_BYTES = 2**30
_NIC_LISTS = ["NCCL_IB_HCA", *(checks.nic_list for checks in CHECKS.values() if checks.nic_list)]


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
    kinds = [port_kinds([port for port in ports if selects(value, port.device)]) for value in lists]
    return {len(kind) for kind in kinds} == {1}


def check_rdma(devices: Devices, memlock_bytes: int | None, env: Mapping[str, str] | None = None) -> Iterator[Finding]:
    """Check the NICs and what opening them needs. `memlock_bytes` is None when unlimited."""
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
    if len(kinds) > 1 and not _named_alike(active, env or {}):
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
