import pytest

from epautotune.errors import InputError
from epautotune.space.target import Gpu, check_shape
from tests.space.targets import target

V2 = {"backend": "deepep-v2", "release": "2.1"}
TORCH = {"backend": "torch", "release": ""}
A100 = Gpu("NVIDIA A100-SXM4-80GB", 108)
GROUPS = {"num_experts": 256, "top_k": 10, "num_expert_groups": 8}

# Each row is a shape that runs, the change that crosses a limit, and words of the refusal.
EDGES = [
    ({"ranks": 8, "hidden": 8176}, {"hidden": 8192}, "hidden size 8192 is too wide"),
    ({"ranks": 16, "hidden": 7936, "top_k": 32}, {"hidden": 8192, "top_k": 1}, "too wide"),
    ({"ranks": 8, "hidden": 2880}, {"release": "1.2.1"}, "multiple of 256, not 2880"),
    ({"ranks": 8, "hidden": 2880}, {"ranks": 16}, "Pad the rows to 3072"),
    ({"ranks": 8, "hidden": 2880}, V2, "multiple of 256"),
    ({"ranks": 8, "hidden": 2880}, {"fp8": True}, "multiple of 128"),
    ({"ranks": 8, "hidden": 48}, {"hidden": 40}, "multiple of 16"),
    ({"ranks": 8}, {"ranks": 12}, "no kernels for 12 ranks"),
    ({"ranks": 4}, {"ranks": 6}, "no kernels for 6 ranks"),
    ({"ranks": 32}, {"ranks": 40}, "no kernels for 40 ranks"),
    ({"ranks": 160}, {"ranks": 168}, "no kernels for 168 ranks"),
    ({"ranks": 24}, {"release": "1.2.1"}, "no kernels for 24 ranks"),
    ({"ranks": 2}, {"ranks": 1}, "2 or more ranks"),
    ({"ranks": 8, "top_k": 32}, {"top_k": 33}, "at most 32 experts a token"),
    ({"ranks": 2, "num_experts": 256}, {"num_experts": 258}, "at most 128 experts a rank"),
    ({"ranks": 16, "num_experts": 1024}, {"num_experts": 1040}, "at most 64 experts a rank"),
    ({"ranks": 128, "top_k": 8}, {"top_k": 9}, "at most 8 nodes"),
    ({"ranks": 64, "top_k": 10}, {"ranks": 96}, "at most 8 nodes"),
    ({"ranks": 128, **GROUPS, "num_limited_groups": 4}, {"num_limited_groups": 5}, "can reach 10"),
    ({"ranks": 2, "gpu": Gpu("NVIDIA A100-PCIE-40GB", 108)}, {"ranks": 4}, "2 ranks only"),
    ({"ranks": 2, "gpu": Gpu("H100-PCIE-80GB", 114), **V2}, {"ranks": 4}, "2 ranks only"),
    ({"ranks": 8, "gpu": A100, "hidden": 8192}, {"ranks": 16}, "SM80 build, which has no internode kernels"),
    ({"ranks": 8, "gpu": A100}, {"fp8": True}, "has no FP8"),
    ({"ranks": 8, "gpu": A100, "release": "hybrid"}, {"backend": "hybrid-ep"}, "Hybrid-EP needs an SM90"),
    ({"ranks": 8, "gpu": A100}, {"release": "2.1"}, "DeepEP 2.1 needs an SM90"),
    ({"ranks": 8, "gpu": A100}, V2, "V2 needs an SM90"),
    ({"ranks": 8, "gpu": A100}, {"gpu": Gpu("Tesla V100-SXM2-32GB", 80)}, "needs an SM80"),
    ({"ranks": 16, "gpu": Gpu("Graphics Device", 124, 90)}, {"gpu": Gpu("Graphics Device", 124, 80)}, "no internode"),
    ({"ranks": 12, "hidden": 8192, **V2}, {"top_k": 33}, "at most 32 experts a token"),
    ({"ranks": 8, "num_experts": 2048, **V2}, {"num_experts": 2056}, "at most 2048 experts"),
    ({"ranks": 2, "num_experts": 1024, **V2, "release": "2.5"}, {"release": "2.1"}, "at most 256 experts a rank"),
    ({"ranks": 16, "num_experts": 1920, **V2}, {"num_experts": 1936}, "at most 120 experts a rank"),
    ({"ranks": 256, **V2}, {"ranks": 264}, "at most 32 nodes"),
    ({"ranks": 3, "hidden": 10, "top_k": 40, "num_experts": 42, **TORCH}, {"ranks": 4}, "cannot be shared evenly"),
]


@pytest.mark.parametrize(("runs", "change", "words"), EDGES)
def test_a_shape_is_refused_just_past_each_limit(runs, change, words):
    check_shape(target(**runs))
    with pytest.raises(InputError, match=f"^train.toml: .*{words}"):
        check_shape(target(**runs | change), "train.toml")
