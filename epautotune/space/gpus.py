"""NVIDIA's data-centre GPUs, found by the names that drivers, schedulers and people give them."""

import re
from typing import NamedTuple

SM80, SM90 = 80, 90  # compute capabilities, as major and minor digit


class GpuModel(NamedTuple):
    num_sms: int
    capability: int
    linked: int = 8  # the most GPUs that its NVLink joins
    per_host: int = 8


_AMPERE, _HOPPER = GpuModel(108, SM80), GpuModel(132, SM90)
MODELS = {
    "GB300": GpuModel(152, 103, linked=72, per_host=4),
    "GB200": GpuModel(152, 100, linked=72, per_host=4),
    "B300": GpuModel(148, 103),
    "B200": GpuModel(148, 100),
    "B100": GpuModel(148, 100),
    "GH200": _HOPPER,
    "H200": _HOPPER,
    "H100": _HOPPER,
    "H800": _HOPPER,
    "L20Y": _HOPPER,  # an H800 under another name
    "H20": GpuModel(78, SM90),
    "A100": _AMPERE,
    "A800": _AMPERE,
    "A30": GpuModel(56, SM80, linked=2),
    "L40": GpuModel(142, 89, linked=1),
    "V100": GpuModel(80, 70),
}
_MODEL = re.compile(rf"({'|'.join(MODELS)})(?!\d)")
_CARD = re.compile(r"PCI-?E|NVL(?![A-Z\d])")  # in a slot, with an NVLink bridge at best. NVL72 is a rack


def model_named(name: str) -> GpuModel | None:
    """Find the model in a name such as "NVIDIA H100 80GB HBM3", "a100-pcie-40gb" or "8xH200"."""
    found = _MODEL.search(name.upper())
    if found is None:
        return None
    model, card = MODELS[found[1]], _CARD.search(name.upper())
    if card is None or model.linked != 8:
        return model
    if found[1] in ("H100", "H800") and card[0] != "NVL":
        model = model._replace(num_sms=114)
    return model._replace(linked=4 if found[1] == "H200" else 2)
