import logging

import pytest

from epautotune.errors import InputError
from tests.tuning.simulated import SMALL_GRID, Workers, knobs, tune


def test_a_second_start_runs_nothing_even_on_other_hosts(cache_dir):
    first, workers = tune(Workers(), num_tokens=4096, node="host-one"), Workers()
    second = tune(workers, {**SMALL_GRID, "budget_s": 5}, num_tokens=3000, node="b", environment={"driver": "2"})
    assert (second.source, second.pair, workers.starts) == ("cache", first.pair, 0)
    assert "host-one" in first.to_json()
    assert "host-one" not in second.to_json()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_tokens": 4097}, "num_tokens"),
        ({"num_ranks": 4}, "num_ranks"),
        ({"fp8": True}, "fp8"),
        ({"mode": "inference"}, "mode"),
        ({"nvl_buffer_size": 512}, "nvl_buffer"),
        ({"model": {"dim": 4096}}, "hidden"),
        ({"environment": {"gpu": "NVIDIA H100"}}, "gpu"),
        ({"environment": {"build": "b2"}}, "build"),
        ({"environment": {"torch": "3"}}, "torch"),
        ({"environment": {"cuda": "14"}}, "cuda"),
        ({"search": {**SMALL_GRID, "routing": "skewed"}}, "search.routing"),
        ({"search": {**SMALL_GRID, "objective": "overlap"}}, "search.objective"),
        ({"search": {**SMALL_GRID, "num_sms": [16]}}, "search.num_sms"),
    ],
)
def test_whatever_changes_the_answer_is_a_miss_that_names_it(change, named, caplog):
    tune(Workers())
    with caplog.at_level(logging.INFO, "epautotune"):
        assert tune(Workers(), **change).source == "tuned"
    assert f"{named} is " in caplog.text


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 1}', None])
def test_a_corrupt_entry_is_a_warning_and_a_miss(cache_dir, caplog, content):
    tune(Workers())
    (entry,) = cache_dir.glob("entries/*.json")
    entry.write_text(entry.read_text().replace('"nvl_chunk": 16', '"nvl_chunk": 999') if content is None else content)
    assert tune(Workers(), num_tokens=64).source == "tuned"
    assert tune(Workers()).source == "tuned"
    assert "corrupt" in caplog.text
    assert tune(Workers()).source == "cache"


def test_an_entry_of_a_newer_format_is_a_miss_and_is_left_alone(cache_dir, caplog):
    tune(Workers())
    (entry,) = cache_dir.glob("entries/*.json")
    entry.write_text('{"format": 99}')
    assert tune(Workers()).source == "tuned"
    assert "a newer version wrote" in caplog.text and "corrupt" not in caplog.text
    assert entry.read_text() == '{"format": 99}'


def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert knobs(tune(Workers(), cache_dir=tmp_path / "file" / "cache")) == (32, 16, 8)
    assert "cannot be written" in caplog.text


def test_force_and_cache_off_measure_again():
    tune(Workers())
    assert tune(Workers(), force=True).source == "tuned"
    assert tune(Workers(), cache=False).source == "tuned"


@pytest.fixture
def dump(tmp_path):
    tune(Workers()).save(tmp_path / "tuned.json")
    return tmp_path / "tuned.json"


def test_a_dump_comes_before_the_cache_and_mild_differences_warn(dump, caplog):
    workers = Workers()
    result = tune(workers, result=dump, num_tokens=100, environment={"build": "b2"})
    assert (result.source, knobs(result), workers.starts) == ("file", (32, 16, 8), 0)
    assert "token count is 4096" in caplog.text
    assert "DeepEP build is b1" in caplog.text


@pytest.mark.parametrize(
    ("job", "edit", "message"),
    [
        ({"num_ranks": 4}, ("", ""), "rank count is 8, and this job's 4"),
        ({"model": {"dim": 4096}}, ("", ""), "hidden size is 2048, and this job's 4096"),
        ({}, ('"backend": "deepep-v1"', '"backend": "torch"'), "back end is torch"),
        ({}, ('"nvl_chunk": 8', '"nvl_chunk": 250'), "combine hangs"),
    ],
)
def test_a_dump_that_does_not_fit_is_refused(dump, job, edit, message):
    dump.write_text(dump.read_text().replace(*edit))
    with pytest.raises(InputError, match=message):
        tune(Workers(), result=dump, **job)


def test_with_autotune_off_deepeps_table_is_used_and_shallow_queues_are_raised(caplog):
    result = tune(Workers(), num_ranks=16, autotune=False, num_sms=28, nvl_buffer_size=256)
    assert (result.source, knobs(result), result.dispatch.nvl_buffer) == ("default", (28, 36, 4), 288)
    assert result.num_qps_per_rank == 28
    assert "nvl_buffer_size = 256 is raised to 288" in caplog.text
