import fcntl
import itertools

import pytest

from tests.tuning.simulated import SMALL_GRID, Workers, bowl, brief, failures, knobs, tune

GRID = {**SMALL_GRID, "strategy": "grid"}


def interrupt(after=None, during=None, search=GRID, **arguments):
    count = itertools.count()

    def fault(setting):
        if next(count) == after or brief(setting) == during:
            raise KeyboardInterrupt

    workers = Workers(fault=fault, noise=0)
    with pytest.raises(KeyboardInterrupt):
        tune(workers, search, **arguments)
    return workers


def a_loser(workers):
    """A finished trial's setting that no later phase needs."""
    return next(s for s, _, _ in workers.trials[:-1] if s.op == "combine" and s.nvl_chunk == 2)


@pytest.mark.parametrize("search", [GRID, {}])
def test_a_resumed_tune_repeats_only_the_interrupted_trial(search):
    whole = Workers(noise=0)
    tune(whole, search, cache=False)
    first, second = interrupt(after=12, search=search), Workers(noise=0)
    result = tune(second, search)
    assert first.trials[-1][0] in second.tried()
    assert (knobs(result)[1:], failures(result)) == ((16, 8), {})
    assert len(second.trials) <= len(whole.trials) - 6


def test_a_torn_last_line_loses_nothing_else(cache_dir):
    first = interrupt(after=10)
    (journal,) = cache_dir.glob("journals/*.jsonl")
    journal.write_bytes(journal.read_bytes() + b'\xff{"event": "end", "sett')
    second = Workers()
    assert knobs(tune(second, GRID)) == (32, 16, 8)
    assert a_loser(first) not in second.tried()
    assert not journal.exists()


def test_finalists_are_timed_again_on_other_hosts():
    interrupt(after=17)  # after the search
    moved = Workers(lambda s, overlap: bowl(s, overlap) * (3 if brief(s) == ("dispatch", 32, 16) else 1))
    assert knobs(tune(moved, GRID, node="b")) in [(32, 8, 8), (32, 24, 8)]


def test_a_trial_that_keeps_ending_the_job_is_at_last_left_alone():
    for _ in range(3):
        interrupt(during=("dispatch", 32, 16))
    result = tune(Workers(), GRID)
    assert failures(result) == {("dispatch", 32, 16): "skipped"}
    assert tune(Workers(), GRID).source == "cache"


def test_samples_of_another_token_count_are_not_mixed_in():
    early = a_loser(interrupt(after=12, num_tokens=2100))
    workers = Workers()
    tune(workers, GRID, num_tokens=4096)
    assert early in workers.tried()


def test_force_discards_an_ordinary_journal_but_resumes_its_own():
    early = a_loser(interrupt(after=10))
    assert early in interrupt(after=10, force=True).tried()
    last = Workers()
    tune(last, GRID, force=True)
    assert early not in last.tried()


def test_a_journal_in_use_by_another_job_is_left_to_it(cache_dir):
    interrupt(after=10)
    (journal,) = cache_dir.glob("journals/*.jsonl")
    before = journal.read_text()
    with journal.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert knobs(tune(Workers(), GRID)) == (32, 16, 8)
    assert journal.read_text() == before


def test_an_unfinished_tune_is_not_cached_and_the_next_start_goes_on():
    search = {"strategy": "grid", "budget_s": 200}
    results = [tune(Workers(), search) for _ in range(4)]
    assert [(result.source, result.tuning.finished) for result in results] == [
        ("tuned", False),
        ("tuned", False),
        ("tuned", True),
        ("cache", True),
    ]
