import os
import re

import pytest

from epautotune.cli.main import main
from epautotune.config.load import load_config
from tests.reports.examples import minimal_result
from tests.support.deep_ep_env import ROOT


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("args", "written"),
    [([], "train.toml"), (["a/b.toml"], "a/b.toml"), (["a/"], "a/train.toml"), (["."], "train.toml")],
)
def test_the_starter_has_a_plan(args, written):
    assert main(["init", *args]) == 0
    assert main(["plan", written]) == 0


def test_the_starters_commented_keys_are_real(tmp_path):
    main(["init"])
    path = tmp_path / "train.toml"
    path.write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", path.read_text()))
    assert load_config(path).deepep.search.num_sms == (16, 24, 32)
    minimal_result().save(tmp_path / "tuned.json")
    assert main(["plan", "train.toml"]) == 0


def test_nothing_is_overwritten_without_force(tmp_path):
    mine = tmp_path / "train.toml"
    mine.write_text("mine")
    assert main(["init"]) == 2
    assert mine.read_text() == "mine"
    assert main(["init", "--force"]) == 0
    assert "[deepep]" in mine.read_text()


@pytest.mark.parametrize("args", [["train.yaml"], ["file/train.toml"], ["--examples", "file"]])
def test_an_unusable_path_exits_with_2(tmp_path, args):
    (tmp_path / "file").touch()
    assert main(["init", *args]) == 2
    assert os.listdir() == ["file"]


def test_examples_are_copied_whole_or_not_at_all(tmp_path):
    mine = tmp_path / "out/configs/starter.toml"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert main(["init", "--examples", "out"]) == 2
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine]

    assert main(["init", "--examples", "out", "--force"]) == 0
    scripts = list(ROOT.glob("slurm/*.sbatch"))
    assert scripts
    for shipped in (*ROOT.glob("configs/*"), *scripts):
        assert (tmp_path / "out" / shipped.relative_to(ROOT)).read_bytes() == shipped.read_bytes()
    assert all(os.access(tmp_path / "out/slurm" / script.name, os.X_OK) for script in scripts)
