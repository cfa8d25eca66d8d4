"""Settings in other tools' forms, wherever a result is taken."""

import json
import re

import pytest

import epautotune
from epautotune.cli.main import main
from epautotune.errors import InputError
from epautotune.results.export import export
from epautotune.results.format import Result, load_result
from tests.frameworks import glue
from tests.frameworks.scenes import play
from tests.frameworks.test_vllm import high_throughput_worker
from tests.frameworks.winners import HYBRID, V1, V2, assert_winners, changed
from tests.reports.examples import full_result

SMS_ONLY = '{"normal_dispatch":{"num_sms":64},"normal_combine":{"num_sms":64}}'
CONFIG_AT_64 = changed(V1, num_sms=64, nvl_chunk=6, nvl_buffer=256, rdma_chunk=6, rdma_buffer=256)
SHAPE = "[model]\ndim = 7168\nnum_experts = 64\ntop_k = 4\n[deepep]\nnum_tokens = 512\n"


def saved(tmp_path, text, name="deepep.json"):
    (tmp_path / name).write_text(text)
    return str(tmp_path / name)


def pair_of(document):
    return Result.model_validate(document).pair


@pytest.mark.parametrize(
    ("document", "form"),
    [
        (V1, "sglang"),
        (V1, "python"),
        ({**V1, "options": {"use_fabric": True}}, "python"),
        (V2, "python"),
        ({**V2, "options": {"allow_hybrid_mode": False}}, "python"),
        (HYBRID, "python"),
        (changed(HYBRID, num_sms=16), "megatron"),
    ],
)
def test_what_export_writes_is_read_back(tmp_path, document, form):
    text = export(Result.model_validate(document), form)
    result = load_result(saved(tmp_path, text))
    assert (result.backend, result.pair, result.imported_from) == (document["backend"], pair_of(document), form)
    assert (result.options, result.gain, result.notes, export(result, form)) == (
        document.get("options"),
        None,
        [],
        text,
    )


@pytest.mark.parametrize(
    ("text", "document"),
    [
        (SMS_ONLY, CONFIG_AT_64),
        (SMS_ONLY.upper().replace("{", '{"_note": "mine", '), CONFIG_AT_64),
        (f"--deepep-config '{SMS_ONLY}'", CONFIG_AT_64),
        (
            f"# --deepep-config '{SMS_ONLY.replace('64', '8')}'\nsglang serve \\\n --deepep-config='{SMS_ONLY}'",
            CONFIG_AT_64,
        ),
        (f"CONFIG='{SMS_ONLY}'", CONFIG_AT_64),
        ("dispatch_config = Config(32, 16, 288, 24, 128)\ncombine_config = Config(32, 3, 288, 16, 128)", V1),
        ("dispatch_config: Config = Config(32, 16, 288, 24, 128)\ncombine_config = Config(32, 3, 288, 16, 128)", V1),
        ('os.environ.setdefault("SGLANG_DEEPEP_V2_NUM_SMS", "32")', changed(V2, num_qps=0)),
        ("export SGLANG_DEEPEP_V2_NUM_SMS=32", changed(V2, num_qps=0)),
        ("python pretrain_gpt.py --moe-hybridep-num-sms 16", changed(HYBRID, num_sms=16, chunk=64)),
    ],
)
def test_settings_as_people_write_them(tmp_path, text, document):
    assert load_result(saved(tmp_path, text)).pair == pair_of(document)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"normal_dispatch": {"num_sms": 64}}', "normal_combine is missing"),
        ('{"normal_dispatch": {}, "normal_combine": {}}', "normal_dispatch: num_sms is missing"),
        ('{"normal_dispatch": 4, "normal_combine": 4}', "normal_dispatch is 4, not a table"),
        (SMS_ONLY.replace("64", "32", 1), "must have the same num_sms"),
        (SMS_ONLY.replace("64", "true"), "num_sms is True, not a whole number"),
        (SMS_ONLY.replace("64", '64, "nvl_chunk": 8'), "nvl_chunk is unknown"),
        (f"A='{SMS_ONLY}'\nB='{SMS_ONLY.replace('64', '8')}'", "normal_dispatch is set twice"),
        ("dispatch_config = combine_config = Config(sms, 8)", "num_sms is 'sms', not a whole number"),
        ("dispatch_config = combine_config = Buffer.get_dispatch_config(8)", "get_dispatch_config(8)', not a table"),
        ("train --moe-hybridep-num-sms $SMS", "--moe-hybridep-num-sms is '$SMS'"),
        ("train --moe-flex-dispatcher-num-sms 16", "not valid JSON"),  # which does not say for which back end
        (f"SGLANG_DEEPEP_V2_NUM_SMS=8 serve --deepep-config '{SMS_ONLY}'", "deepep-v1 and deepep-v2"),
    ],
)
def test_faulty_or_ambiguous_settings_are_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_result(saved(tmp_path, text))


def test_json_in_place_of_a_path_gets_the_remedy():
    with pytest.raises(InputError, match="Save it to a file"):
        load_result(SMS_ONLY)


def test_a_report_claims_no_gain_and_says_where_the_settings_cannot_run(tmp_path, capsys):
    assert main(["report", saved(tmp_path, SMS_ONLY), "--json", "--html", str(tmp_path / "page.html")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["num_sms"], found["combine"], found["imported_from"]) == (64, CONFIG_AT_64["combine"], "sglang")
    assert {found[key] for key in ("gain", "step_gain", "time_us", "hidden")} == {None}
    assert found["verdict"].startswith("No gain is known") and not found["gain_confirmed"]
    assert "defaults of deep_ep.Config" in found["warnings"][0] and "cannot run on two nodes" in found["warnings"][1]


def test_a_comparison_says_whether_the_gain_is_over_the_given_settings(tmp_path, capsys):
    tuned = full_result()
    tuned.save(tmp_path / "tuned.json")
    baseline = tuned.transport.export("sglang", tuned.reference.pair, None)
    for text, verdict in ((SMS_ONLY, "B was not measured against A's"), (baseline, "A's settings are B's baseline")):
        assert main(["report", saved(tmp_path, text), str(tmp_path / "tuned.json")]) == 0
        assert verdict in capsys.readouterr().out


@pytest.mark.parametrize("key", ["result", "baseline"])
def test_plan_holds_them_to_the_rules_of_the_job(tmp_path, capsys, caplog, key):
    config = saved(tmp_path, f'{SHAPE}{key} = "{saved(tmp_path, SMS_ONLY)}"', "job.toml")
    assert main(["plan", config, "--ranks", "8"]) == 0
    assert ("num_sms=64" if key == "baseline" else "deepep.json") in re.sub(r"\s", "", capsys.readouterr().out)
    assert main(["plan", config, "--ranks", "16"]) == 2
    assert "across nodes num_sms must be 4 to 56" in caplog.text


def serve(path):
    epautotune.apply(path)
    glue.V1().step()


def test_apply_uses_them_only_where_they_can_run(ranks, tmp_path):
    played = play(ranks(2), tmp_path, serve, saved(tmp_path, SMS_ONLY))
    assert_winners(played.calls, CONFIG_AT_64, 2)
    assert played.said("the stated settings took effect") == 1
    (tmp_path / "more").mkdir()
    played = play(ranks(2), tmp_path / "more", serve, saved(tmp_path, SMS_ONLY.replace("64", "400")))
    assert {call["num_sms"] for call in played.calls} == {20} and played.said("keeps its own settings") == 1


def test_vllm_takes_sglangs_file(ranks, tmp_path):
    path = saved(tmp_path, export(Result.model_validate(V1), "sglang"))
    assert_winners(play(ranks(2), tmp_path, high_throughput_worker, path).calls, V1, 2)
