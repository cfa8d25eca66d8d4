import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epautotune import InputError, Result, load_result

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
        ("[" * 100_000, "not valid JSON"),
        (json.dumps({"format": 1, "kind": "benchmark"}), "is a benchmark"),
        ("[]", "not an epautotune file"),
        (json.dumps({**LEAST, "format": 2}), "Upgrade epautotune"),
        (json.dumps({**LEAST, "format": "1"}), "not a whole number"),
        (json.dumps({**LEAST, "combine": {**WINNER, "num_sms": 24}}), "same num_sms"),
        (json.dumps({**LEAST, "combine": {"num_sms": 32}}), "combine lacks nvl_chunk"),
        (json.dumps({**LEAST, "combine": {**WINNER, "nvl_chunk": True}}), "combine.nvl_chunk"),
        (json.dumps({**LEAST, "time_us": 10**400}), "time_us"),
        (json.dumps(LEAST)[:-1] + ', "backend": "torch"}', '"backend" twice'),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match=f"r.json: .*{message}"):
        load_result(tmp_path / "r.json")


def test_the_letter_case_of_keys_makes_no_difference(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(LEAST).upper().replace("DEEPEP-V1", "deepep-v1"))
    assert load_result(tmp_path / "r.json") == Result.model_validate(LEAST)
