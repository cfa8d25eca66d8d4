"""Hybrid-EP as the user's own back end, on the double: what it refuses, what trials call, and the commands."""

import dataclasses
import json
import os
import re
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import epautotune
from epautotune.cli.main import main
from epautotune.errors import InputError
from epautotune.measure.probe import probe_for
from epautotune.measure.routing import skewed
from epautotune.moe import ops
from epautotune.space.settings import OPS
from epautotune.space.target import check_shape, why_illegal
from epautotune.transports.hybrid_ep import checks
from epautotune.transports.hybrid_ep.spec import CHUNK_VARIABLES, DOMAIN_VARIABLE, TRANSPORT
from epautotune.transports.protocol import open_backend
from epautotune.transports.registry import choose_transport, hints
from tests.double.fresh import fresh_deep_ep, own_double_only
from tests.frameworks import glue
from tests.moe.support import started
from tests.support.command import epautotune as command
from tests.support.deep_ep_env import CallLog, double_env
from tests.transports.test_contract import CPU, target_for
from tests.tuning import planted


def hybrid(size=2, domains=1, **shape):
    return target_for("hybrid-ep", "hybrid", size, domains, **shape)


def setting(op, num_sms, chunk):
    return TRANSPORT.setting(op, num_sms=num_sms, chunk=chunk)


@pytest.mark.parametrize(
    ("target", "variables", "message"),
    [
        (hybrid(hidden=264), {}, "multiple of 16"),
        (hybrid(hidden=256, fp8=True), {}, "multiple of 512"),
        (hybrid(num_experts=6), {}, "multiple of 4 experts"),
        (hybrid(4, 2, num_tokens=22000), {}, "at most 21844 tokens"),
        (hybrid(4, 2, hidden=16384), {}, "shared memory"),
        (hybrid(4), {DOMAIN_VARIABLE: "3"}, "do not divide"),
        (hybrid(), {CHUNK_VARIABLES["combine"]: "auto"}, "whole number above 0"),
        (hybrid(), {"NUM_OF_TOKENS_PER_GROUP_COMBINE_API": "0"}, "whole number above 0"),
    ],
)
def test_a_shape_that_would_abort_is_refused(target, variables, message):
    with mock.patch.dict(os.environ, variables), pytest.raises(InputError, match=message):
        check_shape(target)


@pytest.mark.parametrize(
    ("domains", "op", "num_sms", "chunk", "legal"),
    [
        (1, "dispatch", 7, 48, True),
        (1, "dispatch", 133, 64, False),
        (1, "dispatch", 8, 24, False),
        (1, "combine", 8, 24, True),
        (1, "combine", 8, 6, False),
        (1, "combine", 8, 0, False),
        (2, "dispatch", 8, 48, False),
        (2, "combine", 8, 48, False),
    ],
)
def test_rules(domains, op, num_sms, chunk, legal):
    assert (why_illegal(hybrid(4, domains), setting(op, num_sms, chunk)) is None) == legal


def test_the_default_goes_by_the_domains_and_the_users_variables(monkeypatch):
    assert hybrid(4).default() == (setting("dispatch", 24, 64), setting("combine", 24, 64))
    monkeypatch.setenv(CHUNK_VARIABLES["combine"], "128")
    monkeypatch.setenv(DOMAIN_VARIABLE, "2")
    assert hybrid(4).default() == (setting("dispatch", 8, 64), setting("combine", 8, 128))


def test_auto_keeps_v1_and_names_hybrid_ep():
    assert choose_transport("auto", True, 8, "hybrid")[0].name == "deepep-v1"
    assert ['backend = "hybrid-ep"' in hint for hint in hints("auto", "hybrid")] == [True]
    assert hints("deepep-v1", "hybrid") == hints("auto", "2.1") == []


def test_a_build_for_one_domain_is_told_by_its_binary(tmp_path):
    binary = tmp_path / "hybrid_ep_cpp.so"
    with mock.patch.dict("sys.modules", hybrid_ep_cpp=mock.Mock(__file__=str(binary))):
        for content, expected in ((b"\0Please rebuild with HYBRID_EP_MULTINODE flag\0", True), (b"\0ELF\0", False)):
            binary.write_bytes(content)
            assert checks.is_for_one_domain() == expected


def trials(target, env, settings, dropped=1):
    with fresh_deep_ep("hybrid", env, ranks_per_host=target.workload.num_ranks // target.num_nodes):
        before = dict(os.environ)
        backend = open_backend(target, dist.group.WORLD, CPU, target.size(settings))
        routing = skewed(target.workload, dist.get_rank(), 0)
        probe = probe_for(backend, np.where(routing == dropped, -1, routing))
        wrong = [probe.run(one, 0, 1).wrong for one in settings]
        backend.close()
        assert dict(os.environ) == before
        return wrong


@pytest.mark.parametrize("domains", [1, 2])
def test_a_trial_makes_the_permuting_calls_and_compiles_only_its_own_two_kernels(ranks, tmp_path, domains):
    log = CallLog(tmp_path)
    settings = [setting("dispatch", 8, 32), setting("combine", 12, 256), setting("combine", 16, 128)]
    settings.append(setting("dispatch", 24, 128))
    env = log.env | {CHUNK_VARIABLES["combine"]: "128"}
    assert ranks(4).run(trials, hybrid(4, domains, num_tokens=601), env, settings) == [[None] * 4] * 4

    assert log.events("violation") == []
    calls = log.events("dispatch", "combine", rank=0)
    assert all(call["permute"] for call in calls)
    assert {(call["event"], call["num_sms"], call["chunk"]) for call in calls} == {
        (one.op, one.num_sms, one.chunk) for one in settings
    }
    assert len(log.events("compile", rank=0)) == 1 + 2 * len(settings)


@own_double_only
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("calls", [{"pad_multiple": 16}, {"pad_multiple": 8, "non_blocking": True, "topk_idx": True}])
def test_a_trial_makes_the_jobs_calls_and_still_finds_a_wrong_row(ranks, tmp_path, fused, fp8, calls):
    log = CallLog(tmp_path, faults=[{"when": {"event": "dispatch", "num_sms": 12, "rank": 1}, "kind": "corrupt"}])
    target = dataclasses.replace(hybrid(hidden=512, fp8=fp8), calls=calls, options={"fuse_permute": fused})
    settings = [setting("dispatch", 64, 128), setting("combine", 64, 256), setting("dispatch", 12, 64)]
    wrong = ranks(2).run(trials, target, log.env, settings, dropped=-1)
    assert wrong == [[None] * 3, [None, None, "dispatch's rows"]] and not log.events("violation")
    assert {call["fused"] for call in log.events("dispatch", "combine")} == {fused}
    assert {(call["fp8"], call["pad"]) for call in log.events("dispatch")} == {(fp8, calls["pad_multiple"])}
    assert {call["non_blocking"] for call in log.events("dispatch", cached=False)} == {"non_blocking" in calls}


@own_double_only
@pytest.mark.parametrize("kind", ["corrupt", "stale"])
@pytest.mark.parametrize(
    ("when", "found"),
    [
        ({"event": "dispatch", "cached": False}, "dispatch's rows"),
        ({"event": "dispatch", "cached": True}, "the cached dispatch's rows"),
        ({"event": "combine", "with_topk": False}, "combine's sums"),
        ({"event": "combine", "with_topk": True}, "combine's sums"),
    ],
)
def test_a_wrong_row_in_any_of_the_four_calls_is_found(ranks, tmp_path, kind, when, found):
    log = CallLog(tmp_path, faults=[{"when": when | {"rank": 1}, "kind": kind, "after": 1}])
    wrong = ranks(2).run(trials, hybrid(), log.env, [setting(when["event"], 8, 64)] * 2)
    assert [by_trial[-1] for by_trial in wrong] == [None, found]


def one_rank_errs(env, tokens, width):
    with fresh_deep_ep("hybrid", env), started("hybrid-ep"), mock.patch.object(ops, "LOOK_EVERY_S", 0.05):

        def call(tokens, width):
            ids = torch.zeros(tokens, 3, dtype=torch.int64) + torch.tensor([0, 1, 5])
            return epautotune.dispatch(torch.ones(tokens, width), ids, ids.float(), 8)[0]

        with pytest.raises(InputError) as refusal:
            call(*((tokens, width) if dist.get_rank() else (4, 256)))
        assert call(3, 64).shape == (6, 64)
        return str(refusal.value)


@pytest.mark.parametrize(("tokens", "width", "message"), [(513, 256, "max_tokens"), (4, 128, "width 128 and 256")])
def test_what_would_hang_is_refused_on_all_ranks(ranks, tmp_path, tokens, width, message):
    log = CallLog(tmp_path)
    assert [message in text for text in ranks(2).run(one_rank_errs, log.env, tokens, width)] == [True, True]
    assert log.events("violation") == []


def test_export_gives_the_variables_and_each_ops_sms(tmp_path, capsys):
    path = tmp_path / "result.json"
    winners = {"dispatch": {"num_sms": 16, "chunk": 32}, "combine": {"num_sms": 32, "chunk": 128}}
    path.write_text(json.dumps({"format": 1, "backend": "hybrid-ep", **winners}))
    assert main(["export", str(path), "--to=megatron"]) == 0
    text = capsys.readouterr().out
    assert "CHUNK_DISPATCH_API=32\n" in text
    assert "CHUNK_COMBINE_API=128\n" in text
    assert "--moe-flex-dispatcher-num-sms 32" in text
    assert "PREPROCESSING" not in text and "Fused" in text

    assert main(["export", str(path), "--to=python"]) == 0
    with mock.patch.dict(os.environ):
        exec(capsys.readouterr().out, names := {})
        assert [os.environ[name] for name in CHUNK_VARIABLES.values()] == ["32", "128"]
    assert names["buffer_arguments"] == {"num_sms_dispatch_api": 16, "num_sms_combine_api": 32}
    assert main(["export", str(path), "--to=sglang"]) == 2


def fused_step(variables):
    with fresh_deep_ep("hybrid", variables):
        glue.Hybrid(fused=True).step()


def test_fused_calls_run_on_what_is_exported(ranks, tmp_path, capsys):
    winners = {"format": 1, "backend": "hybrid-ep"} | dict.fromkeys(OPS, setting("combine", 32, 128).knobs)
    (path := tmp_path / "result.json").write_text(json.dumps(winners))
    assert main(["export", str(path), "--to=megatron"]) == 0
    log, variables = CallLog(tmp_path), dict(re.findall(r"export (\w+)=(\d+)", capsys.readouterr().out))
    ranks(2).run(fused_step, log.env | variables)
    assert {(call["chunk"], call["fused"]) for call in log.events("dispatch", "combine")} == {(128, True)}


@pytest.mark.slow
@own_double_only
def test_tune_survives_an_abort_and_a_hang_and_gives_each_op_its_own_optimum(tmp_path):
    def at(op, num_sms, chunk):
        return {"event": op, "num_sms": num_sms, "chunk": chunk}

    fastest, best = [at("dispatch", 32, 32), at("combine", 32, 256)], [at("dispatch", 16, 32), at("combine", 32, 128)]
    grid = [at(op, n, chunk) for op in ("dispatch", "combine") for n in (16, 24, 32) for chunk in (32, 64, 128, 256)]
    delays = [{"when": when, "ms": 10 if when in best else 50} for when in grid if when not in fastest]
    faults = [{"when": when | {"rank": 1}, "kind": kind} for when, kind in zip(fastest, ("abort", "hang"), strict=True)]
    search = {"num_sms": [16, 32], "dispatch_chunk": [32, 64], "combine_chunk": [128, 256]}
    keys = {"backend": "hybrid-ep", "trial_timeout_s": 4, "compile_timeout_s": 1, "autotune_warmup": 1}
    config, result = planted.config_file(tmp_path, search=search, **keys), tmp_path / "result.json"
    log = CallLog(tmp_path, delays, faults)
    env = double_env("hybrid") | log.env
    command("tune", config, "--nproc=2", "-o", result, env=env)

    tuned = json.loads(result.read_text())
    assert [{"event": op, **tuned[op]} for op in ("dispatch", "combine")] == best
    failed = {(t["op"], t["num_sms"], t["chunk"]): t["status"] for t in tuned["trials"] if t["status"] != "ok"}
    assert failed == {("dispatch", 32, 32): "killed", ("combine", 32, 256): "hang"}
    calls = len(log.events("dispatch"))
    command("tune", config, "--nproc=2", "-o", result, env=env)
    assert (json.loads(result.read_text())["source"], len(log.events("dispatch"))) == ("cache", calls)
