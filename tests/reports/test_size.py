import pytest
from pydantic import ValidationError

from epautotune.config.values import MAX_JSON_BRACKETS, parse_json
from epautotune.errors import InputError
from epautotune.reports.fabric import find_stragglers
from epautotune.reports.page import figures_of, render_page
from epautotune.reports.result import describe_result
from epautotune.results.benchmark import Benchmark
from tests.reports.examples import benchmark, full_result, rank_times


def test_a_large_job_names_its_stragglers_on_a_small_page():
    lags_us = [500 * (rank // 8 == 70 or rank % 100 == 1) for rank in range(4096)]
    result = full_result(ranks=rank_times(lags_us))
    found = [slow.ranks for slow in find_stragglers(result.ranks, on_gpu=True)]
    assert found == [tuple(range(560, 568)), *((rank,) for rank in range(1, 4096, 100))]
    page = render_page(describe_result(result), figures_of(result))
    assert "Node node70" in page and "Rank 4001 on node500" in page
    assert len(page) < 150_000


MANY_KEYS = {f"key{index}": {} for index in range(2000)}


@pytest.mark.parametrize(
    ("place", "value"),
    [
        *((["result", name], [{}] * 2000) for name in ("trials", "ranks", "sm_curve", "notes", "warnings")),
        *((place, [{}] * 2000) for place in (["points"], ["ranks"], ["ranks", 0, "samples_us"])),
        (["result", "tuning", "seconds"], MANY_KEYS),
        (["points", 0, "timings"], MANY_KEYS),
        (["points", 0, "gains", "default"], MANY_KEYS),
    ],
)
def test_errors_do_not_grow_with_the_file(place, value):
    holder = data = benchmark().model_dump()
    for step in place[:-1]:
        holder = holder[step]
    holder[place[-1]] = value
    with pytest.raises(ValidationError) as raised:
        Benchmark.model_validate(data)
    assert raised.value.error_count() < 5


def test_millions_of_objects_are_refused_before_they_are_built():
    with pytest.raises(InputError, match="objects and lists"):
        parse_json("[" + "{}," * MAX_JSON_BRACKETS + "{}]", "big.json")
