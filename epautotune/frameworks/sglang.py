"""An SGLang plugin. SGLang calls `register` in each of its processes; it does nothing unless a variable is set."""

from epautotune.frameworks.switch import serve as register

__all__ = ["register"]
