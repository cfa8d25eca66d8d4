"""The patch for Hybrid-EP."""

from typing import Any

from epautotune.transports.installed import Installed


class PatchHybridEP:
    @staticmethod
    def buffer_class(installed: Installed) -> Any:
        return None


PATCH = PatchHybridEP
