"""Random generators that say which device they were made for. All of them are the CPU's underneath."""

import weakref

import torch

# An operation is handed a new Python object for the same generator, so they are known by their address.
_by_address = weakref.WeakValueDictionary()


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)
        _by_address[self._cdata] = self

    @property
    def device(self):
        return self._device


def check_generator(generator, device):
    found = _by_address.get(generator._cdata, generator).device.type
    if found != device.type:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{found}'")
