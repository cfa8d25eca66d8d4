"""`epautotune plan`: what tuning would try on a stated machine."""

import argparse
import itertools
import json
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from epautotune.cli.options import add_config, positive
from epautotune.config.load import load_config
from epautotune.config.schema import Config, assumed_tokens, how_to_state, is_disabled, remarks, target_of
from epautotune.config.values import ROUTINGS
from epautotune.errors import InputError
from epautotune.log import logger
from epautotune.reports.report import counted
from epautotune.results.fit import check_given, spelt, with_baseline
from epautotune.results.format import load_result
from epautotune.search.problem import Problem, Space, build_space
from epautotune.search.strategies import HOOK_BUDGET_S, Forecast
from epautotune.space.settings import OPS, Setting
from epautotune.space.target import MODELS, NVLINK_DOMAIN, Gpu, Placement, Target, check_shape, model_named
from epautotune.transports.registry import BACKENDS, PLAIN, RELEASE_NAMES, RELEASES, choose_transport, releases_for

_MOST_VALUES_SHOWN = 24
_START_S, _ROUND_S, _COMPILE_S = 30, 0.05, 7  # guesses, but for the last, which is reported for Hybrid-EP
_AUTO_ALONE = "no DeepEP, as a group of 1 rank sends nothing (--ranks plans for a larger one)"
_AUTO_ON_GPUS = "DeepEP, which auto picks on GPUs (--backend torch plans for CPUs)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every candidate")
    parser.add_argument("--gpu", metavar="NAME", help=f"default: B200. Known: {', '.join(MODELS)}")
    parser.add_argument("--sms", type=positive, help="the GPU's SM count (default: from its name)")
    release = f"DeepEP's release, where 1 is {RELEASE_NAMES['1']} (default: the back end's usual one)"
    parser.add_argument("--release", choices=RELEASES, help=release)
    parser.add_argument("--backend", choices=BACKENDS, help="default: CONFIG's")
    parser.add_argument("--ranks", type=positive, help="ranks in the group (default: expert_parallel_degree, or 8)")
    parser.add_argument("--ranks-per-node", type=positive, help="the group's ranks on each node (default: by --gpu)")


def run(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.overrides)
    assumed: list[str] = []
    target = with_baseline(_target(args, config, assumed), config)
    if advice := how_to_state(config, not (args.ranks or config.parallelism.expert_parallel_degree)):
        assumed.append(advice)
    start_up, steps = _start(config, target)
    space = build_space(target, config)
    for warning in remarks(config) + target.transport.remarks(target, config.deepep):
        logger.warning("%s: %s", config.origin, warning)
    plan: dict[str, Any] = {"config": config.origin, "assumed": assumed, "start_up": start_up, "steps": steps}
    plan |= _describe(config, target, space)
    if args.json:
        plan["candidates"] = {op: [_knobs(setting) for setting in space.candidates[op]] for op in OPS}
        # A line for each key: json's own indenting is several times slower on a large grid.
        print("{\n" + ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in plan.items()) + "\n}")
        return 0
    for label, lines in _sections(plan, target, space).items():
        for index, text in enumerate(filter(None, lines)):
            first = f"{'' if index else label:<10}"
            print(textwrap.fill(text, 116, initial_indent=first, subsequent_indent=" " * 12, break_on_hyphens=False))
    return 0


def _target(args: argparse.Namespace, config: Config, assumed: list[str]) -> Target:
    """Describe the machine that the flags and the config state. Appends to `assumed` what neither does."""
    ranks = args.ranks or config.parallelism.expert_parallel_degree
    if ranks is None:
        ranks = next((count for count in (8, 4, 2) if config.model.num_experts % count == 0), NVLINK_DOMAIN)
        assumed.append(f"{ranks} ranks (--ranks)")
    if tokens := assumed_tokens(config):
        assumed.append(tokens)
    asked = args.backend or config.deepep.backend
    transport, release = choose_transport(asked, True, ranks, args.release or releases_for(asked)[0])
    if asked == "auto":
        assumed.append(_AUTO_ALONE if transport.plain else _AUTO_ON_GPUS)
    if release and not args.release:
        assumed.append(f"{RELEASE_NAMES.get(release, release)} as DeepEP's release (--release)")
    gpu = _gpu(args.gpu, args.sms, [] if transport.plain else assumed)
    model = model_named(gpu.name) or MODELS["B200"]
    per_node = min(args.ranks_per_node or model.per_host, ranks)
    nodes = math.ceil(ranks / per_node)
    if not args.ranks_per_node and model.linked > model.per_host:  # the hosts of an NVLink domain count as one node
        nodes = next(count for count in itertools.count(math.ceil(ranks / model.linked)) if ranks % count == 0)
    if not args.ranks_per_node and not transport.plain:
        domain = f", in NVLink domains of {ranks // nodes}" if ranks // nodes > per_node else ""
        assumed.append(f"{per_node} ranks a node{domain} (--ranks-per-node)")
    target = target_of(config, transport, release, gpu, ranks, nodes)
    check_shape(Target(PLAIN, "", gpu, target.workload), config.origin)
    try:
        check_shape(target, config.origin)
    except InputError as error:
        hint = "The torch back end, which `auto` picks on CPUs, can run this: plan for it with --backend torch."
        raise InputError(f"{error} {hint}") from None
    placement = Placement(range(ranks), [f"node{rank // per_node}" for rank in range(ranks)])
    try:
        options = transport.options_on(placement, release, transport.stated_options(config.deepep), {})
    except InputError as error:
        raise InputError(f"{gpu.name} with --ranks-per-node {per_node}: {error}") from None
    if ranks % per_node and not transport.plain:
        raise InputError(f"{ranks} ranks do not fill nodes of {per_node}. Give a --ranks-per-node that divides them.")
    return replace(target, options={**target.options, **options})


def _gpu(name: str | None, num_sms: int | None, assumed: list[str]) -> Gpu:
    if name is None:
        usual = MODELS["B200"].num_sms
        assumed.append("a B200 (--gpu)" if num_sms else f"a B200 with {usual} SMs (--gpu, --sms)")
        return Gpu("B200", num_sms or usual)
    # Drivers write the model in capitals, and DeepEP restricts only the cards whose name has PCIE in capitals.
    name = re.sub(r"\b[a-z]+\d+\b", lambda model: model[0].upper(), name)
    name = re.sub(r"(?i)(?<=A[18]00)[-_]pcie", "-PCIE", name)
    model = model_named(name)
    if num_sms is None:
        if model is None:
            raise InputError(f"--gpu {name}: its SM count is not known. Add --sms, or use one of {', '.join(MODELS)}.")
        num_sms = model.num_sms
        assumed.append(f"{num_sms} SMs (--sms)")
    elif model is None:
        assumed.append(f"that {name} is SM90 (Hopper) or later")
    return Gpu(name, num_sms)


def _start(config: Config, target: Target) -> tuple[str, str | None]:
    """Say what the job's start does and what then follows in its steps. Refuse the files that it would refuse."""
    deepep, search = config.deepep, config.deepep.search
    if search.routing not in ROUTINGS:
        from epautotune.measure.routing import Recording  # numpy, which other plans need not wait for

        try:
            Recording.load(search.routing).routing(target.workload, 0, search.routing)
        except InputError as error:
            if deepep.autotune and not deepep.result and not is_disabled():
                raise
            logger.warning("the start does not tune, but `epautotune tune` would fail: %s", error)
    if is_disabled():
        return f"EPAUTOTUNE_DISABLE is set, so it uses {target.untuned(deepep)}", None
    if deepep.result:
        try:
            for warning in check_given(load_result(deepep.result), target, deepep):
                logger.warning("%s", warning)
        except InputError as error:
            raise InputError(f"{config.origin}: [deepep] result would fail on this target: {error}") from None
        return f"uses {deepep.result}", None
    if not deepep.autotune:
        return f"autotune is off, so it uses {target.untuned(deepep)}", None
    tunes = "uses the cache, or else " * deepep.cache + f"tunes with the {search.strategy} strategy"
    own_sms = target.untuned(deepep).num_sms
    if search.objective != "step" or deepep.mode != "training" or own_sms > (search.max_sms or own_sms):
        return tunes, None
    return tunes, (
        f"the job starts on its own {own_sms} SMs, and tries a few finalists in at most {search.max_steps} steps. It "
        "keeps one only while its steps show a gain. A restart tries the cached choice first, and must prove it again"
    )


def _describe(config: Config, target: Target, space: Space) -> dict[str, Any]:
    search = config.deepep.search
    forecast = Forecast.of(Problem.of(space, target, config.deepep), target, search.strategy)
    seconds = round(_START_S * min(target.num_nodes, 2) + forecast.seconds(_ROUND_S, _COMPILE_S))
    cost = (
        f"roughly {seconds:,} s or {seconds * target.workload.num_ranks / 3600:,.2f} GPU-hours for {forecast}. That "
        f"assumes {_START_S} s for each start of the workers, {_ROUND_S} s a round and {_COMPILE_S} s a compile: "
        "nothing was measured on a GPU, and a tune forecasts again from its own pace. A job waits for at most "
        f"{search.budget_s or HOOK_BUDGET_S:g} s ([deepep.search] budget_s), and its next start goes on from there"
    )
    excluded = [
        {"op": op, "reason": reason, "count": len(settings), "values": _values(settings, list(space.axes[op]))}
        for reason, dropped in space.excluded.items()
        for op in OPS
        if (settings := [setting for setting in dropped if setting.op == op])
    ]
    return {
        "backend": target.transport.name,
        "release": target.release or None,
        "gpu": {"name": target.gpu.name, "num_sms": target.gpu.num_sms},
        "num_nodes": target.num_nodes,
        "workload": asdict(target.workload),
        "options": dict(target.options),
        "default": {setting.op: _knobs(setting) for setting in space.default},
        "baseline": {s.op: _knobs(s) for s in space.baseline} if space.baseline != space.default else None,
        "axes": space.axes,
        "num_candidates": {op: len(space.candidates[op]) for op in OPS},
        "num_sms": sorted({setting.num_sms for op in OPS for setting in space.candidates[op]}),
        "max_sms": space.max_sms,
        "trials": forecast.trials if forecast.compiles else None,
        "compiles": forecast.compiles,
        "forecast_s": seconds,
        "cost": cost,
        "buffer_bytes": space.size.total_bytes or None,
        **dict.fromkeys(("buffer", "token_capacity", "num_allocated_qps")),
        **target.transport.describe_buffer(target, space.size, space.default)[1],
        "excluded": excluded,
    }


def _knobs(setting: Setting) -> dict[str, int]:
    """List the knobs but those at 0, which the back end lacks or chooses itself."""
    return {name: value for name, value in setting.knobs.items() if value}


def _values(settings: Sequence[Setting], axes: Sequence[str]) -> dict[str, list[int]]:
    found = {("num_sms", setting.num_sms) for setting in settings}.union(*(setting.swept for setting in settings))
    return {axis: sorted(value for name, value in found if name == axis) for axis in axes}


def _listed(axes: dict[str, list[int]]) -> Iterator[str]:
    for axis, values in axes.items():
        span = len(values) > _MOST_VALUES_SHOWN and f"{values[0]} to {values[-1]} ({len(values):,} values)"
        yield f"{axis} {span or ' '.join(map(str, values))}"


def _sections(plan: dict[str, Any], target: Target, space: Space) -> dict[str, list[str]]:
    """Return the lines under each label of the text. Empty ones are not printed."""
    work, gpu, release, transport = target.workload, target.gpu, target.release, target.transport
    where = f"{counted(work.num_ranks, 'rank')} on {counted(target.num_nodes, 'node')}"
    machine = f" ({RELEASE_NAMES.get(release, release)}), {gpu.name} with {gpu.num_sms} SMs" if release else ""
    limited = work.num_limited_groups < work.num_expert_groups
    groups = f" from {work.num_limited_groups} of {work.num_expert_groups} groups" if limited else ""
    shape = f"hidden {work.hidden}, {work.num_experts} experts, top-{work.top_k}{groups}"
    payload = f"{work.dtype}{' with FP8 dispatch' if work.fp8 else ''}"
    formula = " (DeepEP works out its own SM count on the machine)" if transport.default_is_formula else ""
    unusual = transport.unusual_options(target.options)
    sections = {
        "Target": [f"{transport.name}{machine}, {where}"],
        "Assumed": plan["assumed"],
        "Workload": [f"{shape}, {work.num_tokens} tokens a rank and call, {payload}, {work.mode}"],
        "Options": [spelt(unusual)] if unusual else [],
        "Start-up": [plan["start_up"]],
        "Steps": [plan["steps"]],
        "Default": [f"{space.default}{formula}"],
        "Baseline": [f"{space.baseline} (a winner must beat this)"] if plan["baseline"] else [],
    }
    for op in OPS:
        values = _listed(_values(space.candidates[op], list(space.axes[op])))
        sections[op.capitalize()] = [counted(len(space.candidates[op]), "candidate"), *values]
    if space.max_sms and space.max_sms < plan["num_sms"][-1]:
        capped = "the pick by transfer time" if plan["steps"] else "a winner"
        sections["SM cap"] = [f"{capped} may use up to {space.max_sms} SMs ([deepep.search] max_sms)"]
    sections["Cost"] = [plan["cost"]]
    sections["Excluded"] = list(_exclusions(plan["excluded"], space))
    return sections | {"Buffer": transport.describe_buffer(target, space.size, space.default)[0]}


def _exclusions(excluded: list[dict[str, Any]], space: Space) -> Iterator[str]:
    yield f"{sum(entry['count'] for entry in excluded):,}" if excluded else "none"
    largest = sorted(excluded, key=lambda entry: -entry["count"])
    for entry in largest[:_MOST_VALUES_SHOWN]:
        swept = space.axes[entry["op"]]
        telling = {axis: values for axis, values in entry["values"].items() if len(values) < len(swept[axis])}
        which = f" ({', '.join(_listed(telling))})" if telling else ""
        yield f"{entry['count']:,} {entry['op']}{which}: {entry['reason']}"
    if rest := largest[_MOST_VALUES_SHOWN:]:
        yield f"and {sum(entry['count'] for entry in rest):,} for other reasons, which --json lists"
