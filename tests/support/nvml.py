"""A made-up machine's answers to the NVML calls that `doctor` makes. A handle is a GPU's index."""

import dataclasses
from types import ModuleType


@dataclasses.dataclass
class Nvml:
    pynvml: ModuleType
    gpus: int = 2
    links: int = 2
    link_mbs: int = 50000
    speed_field: str = "NVML_FI_DEV_NVLINK_GET_SPEED"  # the only one that is answered
    p2p: str = "NVML_P2P_STATUS_OK"
    cluster: int = 0  # of its fabric, which is 0 where NVLink ends at the host
    # These are faults of the last GPU alone.
    mode: str = "NVML_COMPUTEMODE_DEFAULT"
    mig: bool = False
    links_down: int = 0

    def functions(self):
        nvml, last = self.pynvml, self.gpus - 1
        return {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "590.44.01",
            "nvmlDeviceGetCount": lambda: self.gpus,
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetName": lambda gpu: "NVIDIA B200",
            "nvmlDeviceGetComputeMode": lambda gpu: getattr(nvml, self.mode) if gpu == last else 0,
            "nvmlDeviceGetMigMode": lambda gpu: [int(self.mig and gpu == last), 0],
            "nvmlDeviceGetP2PStatus": lambda one, other, capability: getattr(nvml, self.p2p),
            "nvmlDeviceGetHandleByUUID": lambda uuid: 0,
            "nvmlDeviceGetGpuFabricInfo": self._fabric_info,
            "nvmlDeviceGetNvLinkState": self._link_state,
            "nvmlDeviceGetFieldValues": lambda gpu, fields: [self._field_value(field) for field in fields],
        }

    def _fabric_info(self, gpu, pointer):
        info = pointer.contents
        info.clusterUuid[15], info.cliqueId, info.state = self.cluster, 7, self.pynvml.NVML_GPU_FABRIC_STATE_COMPLETED

    def _link_state(self, gpu, link):
        if link >= self.links:
            raise self.pynvml.NVMLError(self.pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return int(gpu < self.gpus - 1 or link >= self.links_down)

    def _field_value(self, field):
        answer = self.pynvml.c_nvmlFieldValue_t(nvmlReturn=self.pynvml.NVML_ERROR_NOT_SUPPORTED)
        if (field[0] if isinstance(field, tuple) else field) == getattr(self.pynvml, self.speed_field):
            answer.nvmlReturn, answer.value.uiVal = 0, self.link_mbs
        return answer
