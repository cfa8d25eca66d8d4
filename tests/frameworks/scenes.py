"""Playing a test's function on shared ranks, each with a deep_ep of its own."""

import importlib
import logging
import types
from typing import NamedTuple

import torch.distributed as dist

from epautotune.results.format import Result
from tests.double.fresh import fresh_deep_ep
from tests.support.deep_ep_env import CallLog


class Played(NamedTuple):
    log: CallLog
    lines: list  # what epautotune logged, rank after rank

    @property
    def calls(self):
        return self.log.events("dispatch", "combine")

    def said(self, text):
        return sum(text in line for line in self.lines)

    def sms(self):
        return [call["num_sms"] for call in self.log.events("dispatch", "combine", rank=0)]


def apply(result, **options):
    import epautotune

    return epautotune.apply(Result.model_validate(result), **options)


def _model():
    return {"dim": 256, "num_experts": 2 * dist.get_world_size(), "top_k": 2}


def setup(**keys):
    """Start the hook for the shape of `glue`, with these keys of [deepep]."""
    import epautotune

    config = {"model": _model(), "deepep": {"backend": "deepep-v1", "num_tokens": 16, **keys}}
    return epautotune.setup(config, dist.group.WORLD)


def titan_start(**keys):
    from epautotune.frameworks.torchtitan import DeepEP, start

    parallelism = types.SimpleNamespace(pipeline_parallel_degree=1)
    start(types.SimpleNamespace(deepep=DeepEP(**keys), parallelism=parallelism), ["deepep-v1"], "outputs")


def on_rank(module, name, args, release, env, settings):
    import epautotune

    lines, logger, handler = [], logging.getLogger("epautotune"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        with fresh_deep_ep(release, env, **settings):
            getattr(importlib.import_module(module), name)(*args)
            epautotune.shutdown()
    finally:
        logger.removeHandler(handler)
    return lines


def play(pool, folder, function, *args, release="1", **settings):
    """No play may break a rule of DeepEP."""
    log = CallLog(folder)
    lines = pool.run(on_rank, function.__module__, function.__name__, args, release, log.env, settings)
    assert log.events("violation") == []
    return Played(log, [line for rank_lines in lines for line in rank_lines])
