import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epautotune import InputError, Result, load_result
from epautotune.results.benchmark import Benchmark
from epautotune.results.format import migrate
from tests.reports.examples import benchmark, full_result

WINNER = {"num_sms": 32, "nvl_chunk": 16, "nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 128}
LEAST = {"format": 1, "backend": "deepep-v1", "dispatch": WINNER, "combine": WINNER}

trials = st.fixed_dictionaries(
    {"op": st.sampled_from(["dispatch", "combine"]), "num_sms": st.integers(1, 200), "status": st.just("ok")},
    optional={"time_us": st.floats(0, 1e12), "cause": st.text(), "from_a_later_version": st.integers(0, 9)},
)


@given(st.lists(trials, max_size=5), st.lists(st.text(), max_size=3), st.floats(0, 1e9))
def test_a_result_survives_a_round_trip(tmp_path_factory, trials, notes, time_us):
    result = Result.model_validate({**LEAST, "trials": trials, "notes": notes, "time_us": time_us, "new": [1]})
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    result.save(path)
    assert load_result(path) == result
    assert json.loads(path.read_text())["new"] == [1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_read_the_same(tmp_path, encoding):
    (tmp_path / "r.json").write_bytes(json.dumps(LEAST, indent=1).replace("\n", "\r\n").encode(encoding))
    assert load_result(tmp_path / "r.json") == Result.model_validate(LEAST)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(LEAST) + "}garbage", "not valid JSON"),
        ('{"a":' + "[" * 100_000, "nested deeper"),
        (json.dumps({"format": 1, "kind": "benchmark"}), "is a benchmark"),
        ("{}", "not an epautotune file"),
        (json.dumps({**LEAST, "format": 2}), "Upgrade epautotune"),
        (json.dumps({**LEAST, "format": "1"}), "not a whole number"),
        (json.dumps({**LEAST, "combine": {**WINNER, "num_sms": 24}}), "same num_sms"),
        (json.dumps({**LEAST, "combine": {"num_sms": 32}}), "combine lacks nvl_chunk"),
        (json.dumps({**LEAST, "combine": {**WINNER, "nvl_chunk": True}}), "combine.nvl_chunk"),
        (json.dumps({**LEAST, "time_us": 10**400}), "time_us"),
        (json.dumps(LEAST)[:-1] + ', "backend": "torch"}', "backend is set twice"),
        (json.dumps({**LEAST, "Backend": "torch"}), "backend is set twice"),
        (json.dumps({**LEAST, "FORMAT": 2}), "format is set twice"),
        ('{\n"format": 1,\nbackend}', "line 3, 'backend}': not valid JSON.*epautotune tune"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match=f"r.json: .*{message}"):
        load_result(tmp_path / "r.json")


@pytest.fixture
def load(tmp_path):
    def load(document):
        (tmp_path / "r.json").write_text(json.dumps(document))
        return load_result(tmp_path / "r.json")

    return load


def in_capitals(value):
    if isinstance(value, dict):
        return {key.upper(): item if key == "seconds" else in_capitals(item) for key, item in value.items()}
    return [in_capitals(item) for item in value] if isinstance(value, list) else value


def test_known_keys_may_have_any_case(load):
    document = in_capitals(json.loads(benchmark().to_json()))
    assert load(document["RESULT"]) == full_result()
    assert Benchmark.model_validate(document) == benchmark()


def test_unknown_keys_are_kept_as_written(load):
    unknown = {"Owner": "Team A", "owner": None, "Tags": {"Format": None, "NUM_SMS": [{"Deep": None}]}}
    document = json.loads(full_result().to_json())
    nested = [document[name] for name in ("dispatch", "workload", "environment", "default")]
    for place in (document, *nested, document["trials"][0], document["default"]["combine"]):
        place.update(unknown)
    result = load(document)
    assert json.loads(result.to_json()) == document
    assert json.loads(benchmark(result=result).to_json())["result"] == document
    assert result.workload == full_result().workload


@pytest.mark.parametrize("typed", [{"num_qp": 17}, {"Num_QP": "17"}, {"queues": 17}, {"queues": 17.0}], ids=str)
def test_a_misspelt_knob_is_refused_and_does_not_count_as_zero(load, typed):
    pair = {"dispatch": {"num_sms": 8}, "combine": {"num_sms": 8}}
    right, wrong = {**LEAST, "backend": "deepep-v2", **pair}, {**pair, "combine": {"num_sms": 8, **typed}}
    for document in (right | wrong, right | {"default": wrong}):
        with pytest.raises(InputError, match=f"combine has {next(iter(typed))}, which is no knob .* lacks num_qps"):
            load(document)
    assert load(right | {"combine": {"num_sms": 8, "note": "mine"}}).pair.combine.num_qps == 0
    assert load(right | {"combine": {"num_sms": 8, "num_qps": 65, **typed}}).pair.combine.num_qps == 65


def test_a_journal_line_with_unnamed_values_gets_their_names():
    line = migrate({"event": "start", "setting": ["combine", 32, 8, 256, 6, 128, 0]})
    knobs = {"num_sms": 32, "nvl_chunk": 8, "nvl_buffer": 256, "rdma_chunk": 6, "rdma_buffer": 128, "num_qps": 0}
    assert line == migrate(line) == {"event": "start", "setting": ["combine", knobs]}
