import codecs
import json

import pytest

TOML = """# Größe
[model]
dim = 2048
num_experts = 64
top_k = 6
[optimizer]
lr = 1e-3
[deepep]
autotune = true
[deepep.search]
strategy = "grid"
num_sms = [16, 24]
"""
YAML = """# Größe
model:
  dim: 2048
  num_experts: 64
  top_k: 6
optimizer: {lr: 1e-3}
deepep:
  autotune: yes
  search:
    strategy: grid
    num_sms: [16, 24]
"""
MEANING = {
    "model": {"dim": 2048, "num_experts": 64, "top_k": 6},
    "optimizer": {"lr": 0.001},
    "deepep": {"autotune": True, "search": {"strategy": "grid", "num_sms": (16, 24)}},
}
SHAPE = "model: {dim: 256, num_experts: 8, top_k: 2}\n"
SAVED = {
    "plain": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "latin-1": lambda text: text.encode("latin-1"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: text.replace("\n", "  \n\n").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "capitals": lambda text: text.upper().replace("TRUE", "true").encode(),
    "hyphens": lambda text: text.replace("_", "-").encode(),
}


def meaning(config):
    return config.model_dump(exclude_unset=True, exclude={"origin"})


@pytest.mark.parametrize("saved", SAVED)
def test_every_way_of_saving_gives_the_same_config(load, saved):
    assert meaning(load(SAVED[saved](TOML))) == MEANING
    assert meaning(load(SAVED[saved](YAML), name="train.yaml")) == MEANING


@pytest.mark.parametrize("text", [TOML, YAML, json.dumps(MEANING), f"---\n{YAML}---\n"])
def test_the_content_picks_the_format_when_the_suffix_does_not(load, text):
    assert meaning(load(text, name="train.txt")) == MEANING


def test_yaml_scalars_mean_what_the_key_needs(load):
    config = load(
        "model: {dim: 0256, num_experts: '8', top_k: 2.0, name: no, flavor: 1.50}\n"
        "training: {steps: 1e3, seq_len: 4_096, seed: ~}\n"
        "activation_checkpoint: {mode: none}\n"
        "compile:\n"
        "deepep: {cache: off, fp8: On, autotune: 'false'}\n",
        name="a.yml",
    )
    model, training, deepep = config.model, config.training, config.deepep
    assert (model.dim, model.num_experts, model.top_k, model.name, model.flavor) == (256, 8, 2, "no", "1.50")
    assert (training.steps, training.seq_len, training.seed) == (1000, 4096, 0)
    assert (deepep.cache, deepep.fp8, deepep.autotune) == (False, True, False)


def test_yaml_aliases_and_merges_work(load):
    text = "base: &base {dim: 256, num_experts: 8, top_k: 2}\nmodel: {<<: *base, top_k: 4}\n"
    model = load(text, name="a.yaml").model
    assert (model.dim, model.top_k) == (256, 4)


def test_yaml_tags_run_nothing(refusal, tmp_path):
    made = tmp_path / "made"
    assert "line 2" in refusal(f"{SHAPE}x: !!python/object/apply:os.mkdir ['{made}']", name="a.yaml")
    assert not made.exists()


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
REFUSED = [
    ("a.toml", "", "holds no tables"),
    ("a.yaml", "# nothing\n", "holds no tables"),
    ("a.yaml", "- 1\n", "holds no tables"),
    ("a.toml", "[model]\ndim = 1\ndim = 2\n", "line 3, 'dim = 2': not valid TOML (this is set twice)"),
    ("a.toml", "[deepep]\nautotune = True\n", "line 2, 'autotune = True'"),
    ("a.toml", "[deepep.search]\nnum_sms = [1,\n", "line 2"),
    ("a.toml", "[model]\ndim = 1\nDIM = 2\n", "[model] dim is set twice"),
    ("a.toml", "[[model]]\ndim = 1\n", "is not a table"),
    ("a.toml", "[model]\ndim = " + "9" * 5000, "not valid TOML"),
    ("a.toml", bytes(range(128)), "not valid TOML"),
    ("a.yaml", bytes(range(128)), "not valid YAML"),
    ("a.toml", bytes(range(1, 256)), "not valid TOML"),
    ("a.yaml", "model:\n  dim: 1\n  dim: 2\n", "line 3: dim is set twice"),
    ("a.yaml", "model:\n\tdim: 1\n", "line 2"),
    ("a.yaml", f"{SHAPE}---\n{SHAPE}", "second document"),
    ("a.yaml", "model: *nowhere\n", "not valid YAML"),
    ("a.yaml", "model: {<<: 3}\n", "no mapping"),
    ("a.yaml", "? [a]\n: 1\n", "a key is a list"),
    ("a.yaml", "model: {dim: yes, num_experts: 8, top_k: 2}", '[model] dim = "yes" is not a whole number'),
    ("a.yaml", f"{SHAPE}deepep: {{trial_timeout_s: '1:30'}}", "is not a finite number"),
    ("a.json", '{"model": {"dim": 1, "dim": 2}}', "dim is set twice"),
    ("a.toml", "#" * (2**20 + 1), "limit of 1 MB"),
    ("a.toml", "a = " + "[" * 40 + "]" * 40, "limit of 32 levels"),
    ("a.toml", "a = " + "[" * 100_000, "limit of 32 levels"),
    ("a.toml", "a." * 400_000 + "a = 1", "limit of 32 levels"),
    ("a.json", "[" * 500_000, "limit of 32 levels"),
    ("a.yaml", "a: " + "[" * 500_000, "limit of 32 levels"),
    ("a.yaml", "a: " + "[" * 40 + "]" * 40, "limit of 32 levels"),
    ("a.yaml", "a: &a [*a]", "limit of 32 levels"),
    ("a.yaml", LAUGHS, "limit of 200,000 values"),
    ("a.yaml", "a: &a 1\nb: [" + "*a, " * 1001 + "]", "limit of 1000 aliases"),
    ("a.toml", "".join(f"[t{n}]\n" for n in range(501)), "limit of 500 unknown"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_a_broken_or_oversized_file_is_refused_by_name(refusal, name, content, cause):
    message = refusal(content, name=name)
    assert f"{name}: " in message
    assert cause in message
