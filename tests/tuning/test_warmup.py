"""When a job's kernels compile, in a pipeline of two stages on the double."""

import json
import shutil

import pytest

from tests.double.fresh import own_double_only
from tests.support.deep_ep_env import CallLog
from tests.support.pipeline import train

pytestmark = [own_double_only, pytest.mark.slow]
SEARCH = {"num_sms": [16, 24, 32], "dispatch_chunk": [64], "combine_chunk": [128], "sm_tolerance": 0}
DELAYS = [{"when": {"event": "combine", "chunk": 64}, "ms": 40}, {"when": {"num_sms": [16, 24]}, "ms": 15}]
OWN_KERNELS = 5
_TUNED = {}  # cache folders, by release


def keys(folder):
    return {"cache_dir": str(folder), "search": SEARCH, "autotune_warmup": 0, "autotune_repeat": 2}


@pytest.fixture
def restart(ranks, tmp_path, tmp_path_factory):
    def start(release, faults=(), kernel_s=0, **options):
        """Return the log, and for each step what rank 0 compiled within it and at its end."""
        if release not in _TUNED:
            ranks(4).run(train, release, CallLog(tmp_path, DELAYS).env, keys(made := tmp_path_factory.mktemp("c")), 1)
            _TUNED[release] = made
        (path,) = shutil.copytree(_TUNED[release], tmp_path / "cache").glob("entries/*.json")
        entry = json.loads(path.read_text())
        path.write_text(json.dumps(entry | {"tuning": entry["tuning"] | {"kernel_s": kernel_s}}))
        log = CallLog(tmp_path, faults=faults)
        pid, steps = ranks(4).run(train, release, log.env, keys(tmp_path / "cache"), 12, **options)[0]
        times = [event["time"] for event in log.events("compile", pid=pid)]
        within = [sum(step.began < time < step.stepped for time in times) for step in steps]
        return log, within, [sum(step.stepped < time < step.ended for time in times) for step in steps]

    return start


@pytest.mark.parametrize(("release", "each"), [("hybrid", 4), ("2.1", 3)])
def test_a_restart_compiles_as_the_job_alone_in_step_1_and_later_only_between_steps(restart, release, each):
    log, within, at_end = restart(release)
    assert within == [OWN_KERNELS] + [0] * 11
    assert at_end[0] == 0 and max(at_end) == each
    assert all(len({call["pid"] for call in log.events("dispatch", num_sms=n)}) == 4 for n in SEARCH["num_sms"])
    assert not log.events("violation") and len(log.events("realloc")) <= 4


@pytest.mark.parametrize(("timeout_s", "most"), [(100, 4), (40, 2), (20, 0)])
def test_a_steps_compiles_stay_within_half_of_a_lowered_timeout(restart, timeout_s, most):
    _, within, at_end = restart("hybrid", kernel_s=7, later_timeout_s=timeout_s)
    assert (sum(within), max(at_end)) == (OWN_KERNELS, most)


def test_a_finalist_that_is_wrong_on_one_rank_never_gets_the_jobs_rows(restart, tmp_path):
    fault = {"when": {"event": "combine", "num_sms": [16, 32], "rank": 1}, "kind": "corrupt"}
    log, _, at_end = restart("hybrid", faults=[fault])
    assert sum(map(bool, at_end)) == 1 and not list((tmp_path / "cache").glob("entries/*.json"))
    assert len([call for call in log.events("combine", rank=0) if call["num_sms"] != 24]) == 2 * 2  # of the checks
