"""Settings in other tools' forms, wherever a result is taken."""

import json
import re

import pytest

import epautotune
from epautotune.cli.main import main
from epautotune.errors import InputError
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
    text = Result.model_validate(document).exported(form)
    result = load_result(saved(tmp_path, text))
    assert (result.backend, result.pair, result.imported_from) == (document["backend"], pair_of(document), form)
    assert (result.options, result.gain, result.notes, result.exported(form)) == (
        document.get("options"),
        None,
        [],
        text,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("document", "form"), [(V1, "python"), (V1, "sglang"), (changed(HYBRID, num_sms=16), "megatron")]
)
def test_an_export_is_read_as_an_editor_saves_it(tmp_path, document, form, encoding):
    text = Result.model_validate(document).exported(form).replace("\n", " \t\r\n") + "\r\n\r\n"
    (tmp_path / "saved").write_bytes(text.encode(encoding))
    assert load_result(tmp_path / "saved").pair == pair_of(document)


@pytest.mark.parametrize("text", [SMS_ONLY, SMS_ONLY.upper().replace("{", '{"_note": "mine", ')])
def test_sglangs_json_is_filled_with_the_defaults_of_deep_ep(tmp_path, text):
    assert load_result(saved(tmp_path, text)).pair == pair_of(CONFIG_AT_64)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('{"normal_dispatch": {"num_sms": 64}}', "normal_combine"),
        ('{"normal_dispatch": {}, "normal_combine": {}}', "num_sms"),
        ('{"normal_dispatch": 4, "normal_combine": 4}', "normal_dispatch"),
        (SMS_ONLY.replace("64", "32", 1), "num_sms"),
        (SMS_ONLY.replace("64", "true"), "num_sms"),
        (SMS_ONLY.replace("64", '64, "nvl_chunk": 8'), "nvl_chunk"),
    ],
)
def test_faulty_json_is_refused_by_its_key(tmp_path, text, key):
    with pytest.raises(InputError, match=key):
        load_result(saved(tmp_path, text))


MEGATRON = Result.model_validate(changed(HYBRID, num_sms=16)).exported("megatron")
PYTHON = Result.model_validate(V1).exported("python")


@pytest.mark.parametrize(
    "text",
    [
        f"sglang serve --deepep-config '{SMS_ONLY}'",
        "export SGLANG_DEEPEP_V2_NUM_SMS=32",
        "torchrun pretrain_gpt.py --moe-hybridep-num-sms 16",
        f"{MEGATRON}\ntorchrun pretrain_gpt.py --moe-flex-dispatcher-backend deepep $MEGATRON_ARGS",
        f"{MEGATRON}\nunset NUM_OF_TOKENS_PER_CHUNK_COMBINE_API",
        f"if false; then\n{MEGATRON}\nfi",
        MEGATRON.replace("16", "16$MORE"),
        PYTHON.replace("num_sms=32", "num_sms=32 * 2"),
        PYTHON[: PYTHON.rindex("num_max_rdma")],
        "",
    ],
)
def test_any_other_script_is_refused_with_the_keys_to_set(tmp_path, text):
    with pytest.raises(InputError, match=r"\[deepep\] backend and num_sms"):
        load_result(saved(tmp_path, text, "launch.sh"))


def test_json_in_place_of_a_path_gets_the_remedy():
    with pytest.raises(InputError, match="Save it to a file"):
        load_result(SMS_ONLY)


def test_a_report_claims_no_gain_and_says_where_the_settings_cannot_run(tmp_path, capsys):
    assert main(["report", saved(tmp_path, SMS_ONLY), "--json", "--html", str(tmp_path / "page.html")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["num_sms"], found["combine"], found["imported_from"]) == (64, CONFIG_AT_64["combine"], "sglang")
    assert {found[key] for key in ("gain", "step_gain", "time_us", "hidden")} == {None}
    assert not found["gain_confirmed"]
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
    path = saved(tmp_path, Result.model_validate(V1).exported("sglang"))
    assert_winners(play(ranks(2), tmp_path, high_throughput_worker, path).calls, V1, 2)
