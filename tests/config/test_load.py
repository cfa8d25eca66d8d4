import copy
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from epautotune.config.load import load_config, schema
from epautotune.errors import InputError

SHAPE = "[model]\ndim = 256\nnum_experts = 8\ntop_k = 2\n"
MODEL = {"dim": 256, "num_experts": 8, "top_k": 2}


def test_a_mapping_loads_and_is_left_unchanged():
    data = {"model": MODEL, "deepep": {"result": None}, "deepep.search": {"num_sms": range(2, 7, 2)}}
    before = copy.deepcopy(data)
    config = load_config(data, ["model.dim=512"])
    assert (config.model.dim, config.deepep.search.num_sms, config.origin) == (512, (2, 4, 6), "config")
    assert data == before


def test_a_config_takes_further_overrides(load):
    config = load(SHAPE + "[deepep]\nresult = 'a.json'")
    assert load_config(config) is config
    assert load_config(config, ["deepep.fp8=true"]) == config.with_deepep(fp8=True)


@pytest.mark.parametrize(("source", "cause"), [(3, "type int"), ("none.toml", "cannot be read"), (".", "directory")])
def test_what_is_no_config_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        load_config(source)


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("deepep.autotune=True", True),
        ("DeepEP.Num-SMs = 24", 24),
        ("deepep.backend=DeepEP_V2", "deepep-v2"),
        ('deepep.backend="torch"', "torch"),
        ("deepep.num_tokens=", None),
        ("deepep.num_tokens=null", None),
        ("deepep.search.num_sms=[16, 24]", (16, 24)),
        ("deepep.search.num_sms=16,24", (16, 24)),
        ("deepep.search.num_sms=16", (16,)),
        ("deepep.search.routing=Round_Robin", "round-robin"),
        ("compile.eager_modules=[a, b]", ("a", "b")),
        ("activation_checkpoint.mode=None", "none"),
        ("model.name=a=b,c", "a=b,c"),
    ],
)
def test_set_reads_values_as_a_shell_leaves_them(load, override, value):
    found = load(SHAPE + "[deepep]\nnum_tokens = 7", override)
    for part in override.partition("=")[0].strip().lower().replace("-", "_").split("."):
        found = getattr(found, part)
    assert found == value


def test_an_empty_choice_is_unset(load):
    assert load(SHAPE + "[deepep]\nbackend = ''").deepep.backend == "auto"


def test_the_last_set_wins_even_over_a_bad_value(load):
    assert load(SHAPE.replace("256", "true"), "model.dim=x", "model.dim=64").model.dim == 64


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("deepep.autotune", "TABLE.KEY=VALUE"),
        ("autotune=true", "under [deepep]"),
        ("deepep=true", "is not a table"),
        ("deepp.autotune=true", "Did you mean [deepep]?"),
        ("zzz.a=1", "[zzz] is not a known table"),
        ("training.zzz=1", "Use one of local_batch_size"),
        ("model.dim.x=1", '[model] dim = {"x": "1"} (from --set) is not a whole number'),
        ("model.dim=", "lacks dim"),
        ("model.top_k=9", "top_k is from --set"),
        ("deepep.search.num_sms=[1,", "--set deepep.search.num_sms=[1,: "),
    ],
)
def test_a_bad_set_is_refused(refusal, override, cause):
    assert cause in refusal(SHAPE, override)


def test_paths_count_from_the_file_and_those_of_set_from_the_working_directory(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    text = SHAPE + (
        "[training]\ndataset_path = '/data/a.txt'\n"
        "[deepep]\nresult = 'My\xa0Run/Tuned.json'\ncache_dir = '~/cache'\nsave_to = 'no'\n"
        "[deepep.search]\nrouting = 'Routes.npz'\n"
    )
    config = load(text, "deepep.save_to=123", name="jobs/train.toml")
    assert config.training.dataset_path == Path("/data/a.txt")
    assert config.deepep.result == tmp_path / "jobs/My\xa0Run/Tuned.json"
    assert config.deepep.cache_dir == Path("/home/someone/cache")
    assert config.deepep.search.routing == str(tmp_path / "jobs/Routes.npz")
    assert config.deepep.save_to == tmp_path / "123"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[training]\nseq_len = true", "[training] seq_len = true holds true or false where a number belongs"),
        ("[optimizer]\nlr = false", "[optimizer] lr = false holds true or false"),
        ("[deepep.search]\nnum_sms = [2, true]", "num_sms = [2, true] holds true or false"),
        ("[deepep.search]\nnum_sms = [2, -4]", "num_sms = [2, -4] holds -4, which is out of range"),
        ("[deepep.search]\nnum_sms = []", "[deepep.search] num_sms = [] is empty"),
        ("[deepep.search]\nnum_sms = '1,024'", "not a whole number"),
        ("[training]\nseq_len = 0", "seq_len = 0 is out of range. Use a number that is above 0"),
        ("[training]\nseq_len = 4.096", "seq_len = 4.096 is not a whole number"),
        ("[training]\nseq_len = '4k'", 'seq_len = "4k" is not a whole number'),
        ("[training]\nseq_len = 9999999999", "below 2,147,483,648"),
        ("[deepep]\ntrial_timeout_s = inf", "not a finite number"),
        ("[deepep]\nautotune = 'maybe'", "Write true or false"),
        ("[deepep]\nbackend = 'troch'", "Did you mean torch?"),
        ("[deepep]\nresult = 3", "is not text"),
        ('[deepep]\nresult = "a\\tuned.json"', "control character"),
        ("[deepep.search]\nrouting = 'skewd'", "Did you mean skewed?"),
        ("num_shared_experts = -1", "0 or more"),
        ("num_expert_groups = 3", "does not divide num_experts = 8"),
        ("num_limited_groups = 2", "needs num_expert_groups"),
        ("num_expert_groups = 2\nnum_limited_groups = 4", "is more than num_expert_groups"),
        ("num_expert_groups = 8\nnum_limited_groups = 1", "fewer than top_k = 2"),
        ("[parallelism]\ndata_parallel_shard_degree = 0", "data_parallel_shard_degree = 0"),
        ("[parallelism]\nexpert_tensor_parallel_degree = 2", "differs from tensor_parallel_degree"),
        ("[parallelism]\npipeline_parallel_degree = 2\npipeline_parallel_microbatch_size = 3", "does not divide"),
    ],
)
def test_a_bad_value_is_refused_with_file_table_key_and_cause(refusal, text, said):
    message = refusal(SHAPE + text)
    assert "train.toml: [" in message
    assert said in message


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("[deepep]\nautotun = true", "autotune"),
        ("[deepep]\nenable = true", "autotune"),
        ("[deepep]\nbudget_s = 3", "to put it under [deepep.search]"),
        ("[deepep]\nstrategie = 'grid'", "[deepep.search] strategy"),
        ("[deepep.search]\nnum_sm = [2]", "num_sms"),
        ("[deepep.serach]\nnum_sms = [2]", "[deepep.search]"),
        ("[search]\nnum_sms = [2]", "[deepep.search]"),
        ("[deep_ep]\nautotune = true", "[deepep]"),
        ("[tuning]\nautotune = true", "[deepep]"),
        ("[train]\nsteps = 3", "[training]"),
        ("[paralelism]\nexpert_parallel_degree = 2", "[parallelism]"),
        ("[activation_checkpointing]\nmode = 'full'", "[activation_checkpoint]"),
        ("[training]\nseq_lne = 8", "seq_len"),
        ("[training]\nbatch_size = 8", "local_batch_size"),
        ("[training]\nsede = 8", "seed"),
        ("[training]\nautotune = true", "to put it under [deepep]"),
        ("[parallelism]\nexpert_paralel_degree = 2", "expert_parallel_degree"),
        ("[parallelism]\nep = 2", "expert_parallel_degree"),
        ("num_expert_group = 2", "num_expert_groups"),
    ],
)
def test_a_misspelt_name_is_refused_with_the_right_one(refusal, text, meant):
    assert refusal(SHAPE + text).endswith(f"Did you mean {meant}?")


def test_a_misspelt_shape_is_not_reported_as_a_missing_one(refusal):
    for right, wrong in (("dim", "dmi"), ("dim", "hidden_size"), ("top_k", "topk"), ("model", "modle")):
        assert right in refusal(SHAPE.replace(right, wrong)).partition("Did you mean")[2]
    assert "to put it under [model]" in refusal(SHAPE.replace("[model]", ""))


def test_other_programs_tables_and_keys_are_left_alone(load, caplog):
    text = (
        f"title = 'run 3'\norigin = 'x'\n{SHAPE}hidden_size = 7168\n"
        "[training]\ndataset_type = 'sft'\nbackend = 'nccl'\n"
        "[deepspeed]\nstage = 3\n[moe]\ntop_k = 4\n[wandb]\nname = 'a'\nmode = 'offline'\n"
    )
    config = load(text)
    assert config == load(SHAPE)
    (record,) = caplog.records
    assert record.getMessage().endswith("[model] hidden_size, [training] dataset_type, [training] backend")


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ("MODEL_ARGS: {--num-experts: 64}", ""),
        ("model_args: {num_experts: 64, attention: flash, rope: true}", ""),
        ("train: {train_iters: 9, global_batch_size: 8, seed: 1}", ""),
        ("model: Qwen/Qwen3-30B-A3B\noptimizer: adam\nlora_rank: 8", ""),
        ("model: {_target_: a.B, n_layer: 12}", "[model] n_layer (ours is n_layers), [model] _target_"),
        ("rng: {seed: 1}\ncompile: {enabled: false}", "[compile] enabled (ours is enable)"),
        ("rng: {seed: 1}\noptimizer: {lr: '${LR}'}", '[optimizer] lr = "${LR}"'),
        ("lora_rank: 8\nmax_steps: 9", "max_steps (ours is under [deepep.search])"),
        ("rng: {seed: 1}\ntraining: {optimizer: {lr: 1}}", "[training.optimizer] (ours is [optimizer])"),
    ],
)
def test_another_programs_names_are_not_taken_for_typos(load, caplog, text, listed):
    config = load(text, *(f"model.{key}={value}" for key, value in MODEL.items()), name="job.yaml")
    assert config.model_dump(exclude={"origin"}) == load(SHAPE).model_dump(exclude={"origin"})
    assert "".join(caplog.messages).partition(" reads: ")[2] == listed


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("[training]\nseq_lne = 8", "seq_len"),
        ("[training]\nlocal_batchsize = 8", "local_batch_size"),
        ("[trainig]\nseq_len = 8\ndataset_type = 'sft'", "[training]"),
        ("[paralelism]\nexpert_parallel_degree = 2", "[parallelism]"),
        ("[deep_ep]\nnum_sms = 8", "[deepep]"),
        ("[tuning]\nautotune = true", "[deepep]"),
        ("[training]\nautotune = true", "to put it under [deepep]"),
        ("[deepep]\nenabled = true", "autotune"),
    ],
)
def test_a_typo_is_refused_beside_another_programs_tables(refusal, text, meant):
    assert refusal(f"{SHAPE}[wandb]\nproject = 'a'\n{text}").endswith(f"Did you mean {meant}?")


KEYS = [(table, key) for table, keys in schema().items() for key in keys]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.binary(max_size=4)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(SCALARS, SCALARS, max_size=2)


@settings(max_examples=300)
@example(("deepep.search", "routing"), b"")
@given(st.sampled_from(KEYS), VALUES)
def test_any_value_loads_or_is_refused_in_our_words(place, value):
    table, key = place
    data = {"model": dict(MODEL)}
    data.setdefault(table, {})[key] = value
    try:
        config = load_config(data)
    except InputError as error:
        assert key in str(error)
    else:
        assert load_config(config.model_dump(exclude={"origin"})) == config
