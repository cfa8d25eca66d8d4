import pytest

from epautotune.config.load import load_config
from epautotune.search.problem import Problem, build_space
from epautotune.search.strategies import Forecast
from tests.tuning.simulated import SMALL_GRID, Workers, tune
from tests.tuning.test_compiles import TOKENS, Compiling, Hybrid, apart, level


@pytest.mark.parametrize(
    ("workers", "search"),
    [
        (Workers, {}),
        (lambda: Workers(noise=0.1), {}),
        (Workers, SMALL_GRID),
        (Workers, {"strategy": "grid", "num_sms": [20, 32]}),
        (lambda: Compiling(level), {}),
        (lambda: Hybrid(apart), {}),
    ],
)
def test_the_rounds_are_near_those_of_a_simulated_tune(workers, search):
    calls = tune(workers := workers(), search, cache=False, **TOKENS).tuning.calls
    config = load_config({"model": {"dim": 2048, "num_experts": 64, "top_k": 6}, "deepep": {"search": search}})
    problem = Problem.of(build_space(workers.target, config), workers.target, config.deepep)
    forecast = Forecast.of(problem, workers.target, config.deepep.search.strategy)
    assert 0.5 < forecast.rounds / (calls / 2) < 2.5
