"""Tuning where each new setting costs compiles, on simulated workers."""

import dataclasses
import math

import pytest

from epautotune.workers.worker import Measure, Open, Opened
from tests.tuning.simulated import Workers, tune

TOKENS = {"num_tokens": 4096}
CURVES = {
    "levels off early": lambda n: max(1, 10 / n),
    "levels off late": lambda n: max(1, 40 / n),
    "levels off slowly": lambda n: 1 + 4 / n,
    "valley": lambda n: 1 + 0.3 * abs(math.log(n / 32)),
    "peak at few": lambda n: 1 + 0.3 * abs(math.log(n / 8)),
    "still rising": lambda n: n**-0.5,
}


class Compiling(Workers):
    """V2 keeps its kernels on disk, which `built` stands for. Each takes `kernel_s`."""

    backend, nic = "deepep-v2", 65  # the queue pairs that DeepEP allocates

    def __init__(self, time_us, kernel_s=0, built=(), **options):
        super().__init__(lambda setting, overlap: 1000 * time_us(setting), **options)
        self.kernel_s, self.built, self.compiles, self.cut = kernel_s, set(built), 0, []

    def kernels(self, setting):
        calls = ("fresh", "cached") if setting.op == "dispatch" else ("combine",)
        channels = setting.num_sms if setting.op == "dispatch" and self.target.num_nodes > 1 else 1
        return {
            key for call in calls for key in [(call, setting.num_sms, setting.num_qps or self.nic), (call, channels)]
        }

    def run(self, request, channel):
        if isinstance(request, Measure):
            for kernel in sorted(self.kernels(request.setting) - self.built, key=str):
                if late := self.spend(self.kernel_s, request):
                    self.cut.append(request.setting)
                    return late
                request = dataclasses.replace(request, limit_s=request.limit_s - self.kernel_s)
                self.built.add(kernel)
                self.compiles += 1
        reply = super().run(request, channel)
        return dataclasses.replace(reply, facts={"automatic_qps": self.nic}) if isinstance(reply, Opened) else reply


class Hybrid(Compiling):
    backend = "hybrid-ep"

    def kernels(self, setting):
        return {(setting, "with weights"), (setting, "without"), "scan"}

    def run(self, request, channel):
        if isinstance(request, Open):
            self.built, self.size = set(), None
        self.routed = set(range(200))
        return super().run(request, channel)


def level(setting):
    return max(1, 40 / setting.num_sms)


def apart(setting):
    """Dispatch is fastest at 16 SMs and chunk 128, and combine at 32 and 256."""
    num_sms, chunk = (16, 128) if setting.op == "dispatch" else (32, 256)
    return 1 + 0.3 * abs(math.log(setting.num_sms / num_sms)) + 0.2 * abs(math.log(setting.chunk / chunk))


@pytest.mark.parametrize("objective", ["transfer", "step"])
@pytest.mark.parametrize(("num_ranks", "nic", "most"), [(8, 65, 20), (16, 65, 35), (16, 129, 35)])
@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_v2_comes_within_3_percent_for_few_compiles(curve, num_ranks, nic, most, objective):
    workers = Compiling(lambda s: curve(s.num_sms) * (0.9 if s.num_qps == 17 else 1), noise=0.02)
    workers.nic = nic
    result = tune(workers, {"objective": objective}, num_ranks, cache=False, **TOKENS)
    assert curve(result.pair.num_sms) <= 1.03 * min(map(curve, (4, 8, 12, 16, 20, 24, 32, 48, 64)))
    assert [setting.num_qps for setting in result.pair] == [17 if num_ranks > 8 else 0] * 2
    finalists = 3 if objective == "step" else 0  # for home, or a count below the job's own
    assert workers.compiles <= most + finalists and result.tuning.finished
    assert nic == 129 or not any(setting.num_qps == 65 for setting in workers.tried())  # which automatic then means
    if objective == "step":
        assert min(pair.num_sms for pair in result.untried) < 20 < max(pair.num_sms for pair in result.untried)
    else:
        assert max(setting.num_sms for setting in workers.tried()) <= result.tuning.max_sms


def test_the_start_of_a_plateau_is_tried_before_its_middle():
    """From the baseline's 20 SMs up the curve is level, and it dips where it levels off."""
    workers = Compiling(lambda s: 0.93 if s.num_sms == 12 else max(1, 10 / s.num_sms))
    assert tune(workers, {}, cache=False).pair.num_sms == 12


def test_every_listed_sm_count_is_tried():
    workers = Compiling(lambda s: 1 if s.num_sms == 10 else 2)
    assert tune(workers, {"num_sms": [6, 8, 10, 12, 14, 16, 24, 32]}, cache=False).pair.num_sms == 10


@pytest.mark.parametrize("num_ranks", [8, 16])
def test_hybrid_ep_gives_each_op_its_own_settings_for_40_compiles(num_ranks):
    workers = Hybrid(apart)
    result = tune(workers, {}, num_ranks, cache=False, **TOKENS)
    assert [(setting.num_sms, setting.chunk) for setting in result.pair] == [(16, 128), (32, 256)]
    assert workers.compiles <= 40


@pytest.mark.parametrize("objective", ["transfer", "overlap", "step"])
def test_fused_calls_get_the_chunk_that_is_best_for_both_ops(objective):
    workers = Hybrid(lambda s: level(s) * {64: 2, 128: 1.2, 256: 1 + 2 * (s.op == "dispatch")}[s.chunk])
    result = tune(workers, {"objective": objective}, cache=False, fuse_permute=True, **TOKENS)
    assert {setting.chunk for pair in (result.pair, *result.untried[1:]) for setting in pair} == {128}
    assert result.pair.num_sms > 24 and workers.compiles <= 40
    assert objective != "step" or (result.home.pair.num_sms == 24 and len(result.untried) > 3)


def test_a_count_that_was_slow_with_another_chunk_is_tried_again():
    """Combine gets more SMs and a larger chunk in one move, as the default chunk has no work for them."""
    workers = Hybrid(lambda s: (1 + 0.2 * abs(math.log(s.num_sms / 24))) * (1 if s.chunk == 256 else 2))
    combine = tune(workers, {}, cache=False, **TOKENS).combine
    assert (combine.num_sms, combine.chunk) == (24, 256)


def test_sms_that_would_have_nothing_to_do_are_not_tried():
    workers = Hybrid(level)
    tune(workers, {}, cache=False, num_tokens=1024)
    shares = {"dispatch": lambda chunk: 1024 // chunk, "combine": lambda chunk: chunk // 4}
    assert all(s.num_sms <= shares[s.op](s.chunk) for s in workers.tried()[2:])


def test_finalists_keep_the_jobs_chunks_and_lie_on_both_sides():
    workers = Hybrid(lambda s: max(1, 12 / s.num_sms) if s.op == "combine" else level(s))
    result = tune(workers, {"objective": "step"}, cache=False, **TOKENS)
    assert {setting.chunk for pair in result.untried for setting in pair} == {64}
    assert min(pair.num_sms for pair in result.untried) < 24 < max(pair.num_sms for pair in result.untried)
    assert result.dispatch.num_sms > result.combine.num_sms and workers.compiles <= 40


@pytest.mark.parametrize("kind", [Compiling, Hybrid])
@pytest.mark.parametrize("budget_s", [190, 220, 250, 300])
def test_a_short_budget_cuts_no_compile_and_ends_on_a_confirmed_gain(kind, budget_s):
    workers = kind(level, kernel_s=16 if kind is Compiling else 11)
    result = tune(workers, {"budget_s": budget_s, "objective": "transfer"}, cache=False, **TOKENS)
    assert not workers.cut and workers.now_s <= budget_s
    assert result.gain.low > 0.1


def test_a_budget_for_one_finalist_is_spent_on_more_sms():
    result = tune(Compiling(level, kernel_s=16), {"budget_s": 190}, cache=False, **TOKENS)
    assert [pair.num_sms for pair in result.untried] == [20, 24]


def test_a_cut_compile_is_held_against_no_setting(tmp_path):
    """The baseline's kernels are on disk, so nothing says what a compile costs until one is cut."""
    baseline = Compiling(level)
    tune(baseline, {"num_sms": [20]}, cache=False)
    first = Compiling(level, kernel_s=100, built=baseline.built)
    tune(first, {"budget_s": 90, "objective": "transfer"}, cache_dir=str(tmp_path))
    second = Compiling(level, kernel_s=100, built=first.built)
    result = tune(second, {"budget_s": 9000, "objective": "transfer"}, cache_dir=str(tmp_path))
    assert first.cut == [second.tried()[2]]
    assert result.tuning.finished and {trial.status for trial in result.trials} == {"ok"}


def test_the_next_start_knows_what_a_compile_costs(tmp_path):
    first = Compiling(level, kernel_s=40)
    assert not tune(first, {"budget_s": 300}, cache_dir=str(tmp_path)).tuning.finished
    second = Compiling(level, kernel_s=40, built=first.built)
    tune(second, {"budget_s": 100}, cache_dir=str(tmp_path))
    assert not first.cut and not second.cut and second.compiles == 0


@pytest.mark.parametrize("kind", ["hang", "killed"])
def test_a_failure_at_the_fastest_count_leaves_the_next_best(kind):
    workers = Compiling(lambda s: 100 / s.num_sms, fault=lambda s: kind if s.num_sms == 64 else None)
    assert tune(workers, {}, cache=False).pair.num_sms == 48


def test_a_job_that_ends_in_a_compile_starts_again_with_that_setting(tmp_path):
    def end(setting):
        if setting.num_sms == 64:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(Compiling(level, fault=end), {}, cache_dir=str(tmp_path))
    second = Compiling(level)
    tune(second, {}, cache_dir=str(tmp_path))
    assert second.tried()[2].num_sms == 64


def test_a_hang_that_outlasts_the_budget_does_not_block_every_start(tmp_path):
    class Hanging(Compiling):
        def run(self, request, channel):
            hangs = isinstance(request, Measure) and request.setting.num_sms == 64
            return self.spend(1000, request) if hangs else super().run(request, channel)

    results = [tune(Hanging(level), {"budget_s": 100}, cache_dir=str(tmp_path)) for _ in range(3)]
    assert results[-1].pair.num_sms == 48
