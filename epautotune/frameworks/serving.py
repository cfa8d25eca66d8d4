"""What the servers' plugins share. Nothing heavy is imported unless a variable asks for epautotune."""

import os

from epautotune.cluster.processes import SWITCH_VARIABLE

VARIABLE = "EPAUTOTUNE_SERVE"  # 1, or the path of a config


def serve() -> None:
    """Switch on for inference, or take up the switch that a launcher has passed on."""
    value = os.environ.get(VARIABLE, "").strip()
    asked = value.lower() not in ("", "0", "false", "no", "off")
    if not asked and not os.environ.get(SWITCH_VARIABLE):
        return
    from epautotune.frameworks.process import switched_off
    from epautotune.frameworks.switch import load_switch, resume, switch_on

    if os.environ.get(SWITCH_VARIABLE):
        resume()  # Ray forwards the switch without the PYTHONPATH that would have done this
    elif not switched_off():
        source = None if value.lower() in ("1", "true", "yes", "on") else value
        config = load_switch(source, ["deepep.mode=inference"])
        switch_on(config, quiet=True)  # some of a server's processes never dispatch
        if path := config.deepep.result:
            warn_of_caveats(str(path), str(path))


def warn_of_caveats(path: str, origin: str) -> None:
    from epautotune.log import logger
    from epautotune.results.export import caveats
    from epautotune.results.format import load_result

    if (result := load_result(path)).overrides_framework:
        for caveat in caveats(result):
            logger.warning("%s: %s", origin, caveat)
