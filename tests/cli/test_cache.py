import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from epautotune.cli.main import main
from epautotune.config.schema import DeepEP
from epautotune.files import try_lock
from epautotune.results.cache import Cache, list_items, remove_item
from tests.released.job import FILES
from tests.reports.examples import step_result
from tests.support.deep_ep_env import ROOT

OTHER = "0123456789abcdef"


@pytest.fixture
def folder(tmp_path):
    """A cache of an earlier release: an entry, a ban with no key, and a journal."""
    return shutil.copytree(FILES / "cache-v1", tmp_path / "stored", copy_function=shutil.copyfile)


@pytest.fixture
def cache(folder, capsys):
    def cache(*words, code=0):
        assert main(["cache", *map(str, words), "--dir", str(folder)]) == code
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in words else text

    return cache


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def age(folder, days):
    for path in files(folder):
        os.utime(path, (time.time() - days * 86400,) * 2)


def states(cache):
    return [(item["kind"], item["state"]) for item in cache("list", "--json")]


def test_list_shows_shape_gpu_age_and_gain(cache, folder):
    age(folder, 3)
    entry, ban, journal = cache("list", "--json")
    stored = json.loads(next(folder.glob("entries/*")).read_text())
    assert (entry["gain"], round(entry["age_days"])) == (stored["gain"]["value"], 3)
    assert entry["hidden"] == ban["hidden"] == stored["key"]["hidden"] and round(ban["expires_in_days"]) == 4
    assert list(entry) == list(ban) == list(journal)
    (row,) = [line for line in cache("list").splitlines() if entry["id"] in line]
    assert all(part in row for part in (f"hidden {entry['hidden']}", entry["gpu"], "3 d", f"{entry['gain']:+.1%}"))


def test_a_ban_with_no_key_and_no_entry_is_listed(cache, folder):
    shutil.rmtree(folder / "entries")
    ban, _ = cache("list", "--json")
    assert ban["hidden"] is None and f"{ban['op']} num_sms={ban['num_sms']}" in cache("list")


def test_remove_takes_a_unique_prefix_and_nothing_on_a_bad_one(cache, folder):
    entry = next(folder.glob("entries/*"))
    twin = shutil.copy(entry, entry.with_stem(entry.stem[:8] + "0" * 8))
    before = files(folder)
    for words in ([entry.stem[:8]], [entry.stem, "zz"], [""], [], [entry.stem, "--all"]):
        cache("remove", *words, code=2)
    assert cache("remove", twin.stem[:14], "--dry-run") == f"would remove entry {twin.stem}\n"
    assert files(folder) == before
    cache("remove", twin.stem[:14].upper())
    assert files(folder) == before - {twin}


def test_prune_goes_by_age(cache, folder):
    age(folder, 6)
    assert cache("prune") == cache("prune", "--older-than", 10) == ""
    age(folder, 8)
    assert cache("prune", "--older-than", 1, "--dry-run").count("would remove") == 3
    assert states(cache) == [("entry", "ok"), ("ban", "expired"), ("journal", "ok")]
    cache("prune")
    assert states(cache) == [("entry", "ok"), ("journal", "ok")]
    cache("prune", "--older-than", 7.5)
    assert not files(folder)


def test_a_dead_jobs_mark_stays_as_long_as_its_entry(cache, folder):
    entry = next(folder.glob("entries/*"))
    (folder / "checks").mkdir()
    (folder / "checks" / f"{entry.stem}-{OTHER * 2}").touch()
    age(folder, 8)
    entry.touch()
    cache("prune", "--older-than", 1)
    assert states(cache) == [("entry", "ok"), ("mark", "ok")]


@pytest.mark.parametrize("words", [["remove", "--all"], ["prune", "--older-than", "0"]])
def test_held_newer_and_foreign_files_stay(cache, folder, words):
    doomed = {*folder.glob("entries/*"), *folder.glob("fatal/*/*"), folder / "entries" / f"{'f' * 16}.json"}
    (folder / "entries" / f"{'f' * 16}.json").write_text("{torn")
    ban_folder = next(folder.glob("fatal/*"))
    for name in (f"entries/{OTHER}.json", f"journals/{OTHER}-8.jsonl", ban_folder / f"{OTHER}.json"):
        (folder / name).write_text('{"format": 2}\n')
    for name in ("notes.txt", "entries/mine.json"):
        shutil.copy(FILES / "result-v1.json", folder / name)
    (folder / "entries" / f"{'e' * 16}.json").symlink_to(folder / "notes.txt")
    journal = next(path for path in folder.glob("journals/*") if OTHER not in path.name)
    with journal.open("a") as file, Cache(DeepEP(cache_dir=str(folder)), {}).checking():
        assert try_lock(file)
        age(folder, 9)
        before = files(folder)
        assert {("entry", "corrupt"), ("ban", "newer"), ("journal", "held"), ("mark", "held")} <= set(states(cache))
        cache("remove", OTHER, code=2)
        cache(*words)
        assert files(folder) == before - doomed


def test_a_journal_taken_up_after_the_listing_stays(folder):
    journal = list_items(folder)[-1]
    with journal.path.open("a") as file:
        assert try_lock(file) and remove_item(journal) == "a running job holds it"
    assert journal.path.exists()


def test_the_folder_comes_from_a_config(folder):
    config = [str(ROOT / "configs" / "cpu_demo.toml"), "--set", f"deepep.cache_dir={folder}"]
    entry = next(folder.glob("entries/*"))
    assert main(["cache", "remove", entry.stem, *config]) == 0 and not entry.exists()
    assert main(["cache", "remove", "--all", *config]) == 0 and not files(folder)


def test_the_usual_folder_is_listed_without_torch(folder):
    code = (
        "import sys; from epautotune.cli.main import main; sys.exit(main(['cache', 'list']) or 'torch' in sys.modules)"
    )
    env = os.environ | {"EPAUTOTUNE_CACHE_DIR": str(folder)}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "1 entry and 1 ban." in done.stdout, done.stderr


def test_step_choices_and_offered_configs_are_listed_pruned_and_removed(cache, folder):
    (entry,) = folder.glob("entries/*")
    key, steps = json.loads(entry.read_text())["key"], step_result().steps
    Cache(DeepEP(cache_dir=folder, name="nightly"), key).store_head_start(1, steps)
    Cache(DeepEP(cache_dir=folder), key).store_death(OTHER, "48 SMs")
    (folder / "configs").mkdir()
    for suffix in ("toml", "json"):
        (folder / "configs" / f"{entry.stem}.{suffix}").write_text("")
    listed = cache("list", "--json")
    (choice,) = [item for item in listed if item["kind"] == "steps"]
    assert (choice["num_sms"], choice["step_gain"], choice["step_choice"]) == (12, 0.05, "final")
    assert choice["name"] == "nightly" and "nightly" in cache("list")
    assert [item["suspect"] for item in listed if item["kind"] == "death"] == ["48 SMs"]
    assert [item["hidden"] for item in listed if item["kind"] == "config"] == [key["hidden"]] * 2
    assert any(choice["id"] in line and "+5.0%" in line for line in cache("list").splitlines())
    assert cache("remove", choice["id"]) == f"removed steps {choice['id']}\n"
    age(folder, 40)
    cache("prune", "--older-than", 30)
    assert not files(folder)
