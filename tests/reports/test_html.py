"""The `report` command and its page."""

import copy
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from itertools import product

import pytest

from epautotune.cli.main import main
from epautotune.results.format import Result
from epautotune.results.summary import verdict
from epautotune.space.target import NUM_SMS, Knob
from epautotune.transports.registry import PLAIN, TRANSPORTS
from tests.reports.examples import HOSTILE, benchmark, full_result, minimal_result, rank_times, workload


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.text = source, [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def cells(self, style):
        return [attrs["title"] for tag, attrs in self.elements if tag == "td" and style in attrs.get("class", "")]


@pytest.fixture
def page_of(tmp_path):
    def render(record):
        record.save(tmp_path / "file.json")
        assert main(["report", str(tmp_path / "file.json"), "--html", str(tmp_path / "page.html")]) == 0
        return Page((tmp_path / "page.html").read_text())

    return render


def test_a_results_page(page_of, capsys):
    page = page_of(full_result(ranks=rank_times([0] * 15 + [400])))
    assert "25.0%" in capsys.readouterr().out
    parts = ["25.0%", "Rank 15 on node1", "Transfer time against SMs", "Dispatch candidates", "[deepep]"]
    assert sorted(parts, key=page.text.index) == parts
    assert page.cells("is-winner") == ["winner, 1.01 ms", "winner, 1.02 ms"]
    assert page.cells("is-baseline") == ["baseline, 1.80 ms", "baseline, 1.63 ms"]
    assert page.cells("failed") == ["no answer in 30 s"]


def test_a_benchmarks_page_has_a_curve_for_each_variant_and_scope(page_of):
    page = page_of(benchmark())
    assert page.elements.count(("g", {"class": "all-to-all"})) == 6
    assert "Combine candidates" in page.text


def test_one_node_has_one_map_for_each_op(page_of):
    page = page_of(full_result(workload=workload(num_ranks=8)))
    assert page.text.count("SMs \\ NVL chunk") == 2


@pytest.mark.parametrize("backend", ["deepep-v1", "deepep-v2", "torch"])
def test_minimal_results(page_of, backend):
    assert verdict(minimal_result(backend)) in page_of(minimal_result(backend)).text


def test_text_from_files_stays_text_and_the_page_loads_nothing(page_of):
    ranks = [rank.model_copy(update={"host": HOSTILE}) for rank in rank_times([0, 900])]
    failure = {"op": "combine", "num_sms": 8, "status": "error", "cause": HOSTILE}
    tuning = {"strategy": HOSTILE, "seconds": {HOSTILE: 1}}
    environment = {"gpu": HOSTILE, "device": "cuda"}
    result = full_result(notes=[HOSTILE], ranks=ranks, trials=[failure], tuning=tuning, environment=environment)
    page = page_of(result)
    assert page.text.count("<script>alert(1)</script>") == 6
    assert page.cells("failed")[0].endswith("\"'&")
    assert not {"script", "link", "img", "iframe", "a"} & {tag for tag, _ in page.elements}
    assert not any(text in page.source for text in ("\x1b", "\u202e", "url(", "@import", "://"))


def leaves(value, path=()):
    """The path of every value, though only of each list's first item."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            if key not in ("combine backward", "dispatch backward", "all-to-all"):
                yield from leaves(child, (*path, key))
    yield path


@pytest.mark.slow
@pytest.mark.parametrize("odd", [None, 0, 1e-320, 10**15, 10**400, [], {}], ids=lambda odd: str(odd)[:8])
def test_no_odd_value_gives_a_traceback(tmp_path, odd, monkeypatch):
    monkeypatch.setattr("epautotune.cli.report.print_report", lambda *_: None)  # it only lays out text, slowly
    breakdown = {"transfer_share": 0.2, "wait_share": 0.1, "advice": "gc", "advice_share": 0.1}
    result = full_result(trials=full_result().trials[:2], ranks=[], breakdown=breakdown)
    estimate = {"layer_passes": 2, "saved_ms_per_step": 1}
    extras = {"ranks": rank_times([0, 0], samples=3), "links": {"rdma_gbs": 50}, "estimate": estimate}
    extras["recorded_us"] = 5
    document = json.loads(benchmark({4096: (1, 2, 3)}, result=result, **extras).to_json())
    codes = set()
    for *parents, last in filter(None, leaves(document)):
        changed = place = copy.deepcopy(document)
        for key in parents:
            place = place[key]
        place[last] = odd
        for content in [changed, changed["result"]] if parents[:1] == ["result"] else [changed]:
            (tmp_path / "odd.json").write_text(json.dumps(content))
            codes.add(main(["report", str(tmp_path / "odd.json"), "--html", os.devnull]))
    assert codes == {0, 2}


@pytest.mark.parametrize("page", ["file.json", "."])
def test_the_page_may_not_replace_the_file_or_a_folder(tmp_path, page):
    full_result().save(tmp_path / "file.json")
    assert main(["report", str(tmp_path / "file.json"), "--html", str(tmp_path / page)]) == 2
    assert json.loads((tmp_path / "file.json").read_text())["format"] == 1


def test_only_the_page_needs_jinja_and_nothing_needs_torch(tmp_path):
    benchmark().save(tmp_path / "file.json")
    code = """if True:
        import sys
        import epautotune.cli.export, epautotune.cli.plan
        from epautotune.cli.main import main
        assert "numpy" not in sys.modules
        assert main(["report", "file.json"]) == 0 and "jinja2" not in sys.modules
        assert main(["report", "file.json", "--html", "page.html"]) == 0 and "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("count", "corner", "panels"),
    [(0, "SMs", 0), (1, "SMs \\ LANES", 0), (2, "DEPTH \\ LANES", 2), (3, "DEPTH \\ LANES", 4)],
)
def test_a_transport_may_have_any_knobs(page_of, monkeypatch, capsys, count, corner, panels):
    names = ["lanes", "depth", "burst"][:count]

    class Other(type(PLAIN)):
        name, knobs = "other", (NUM_SMS, *(Knob(name, name.upper()) for name in names))

    monkeypatch.setitem(TRANSPORTS, "other", Other())
    grid = [dict(zip(["num_sms", *names], values, strict=True)) for values in product((2, 10), repeat=count + 1)]
    trials = [dict(knobs, op="dispatch", status="ok", time_us=100 + index) for index, knobs in enumerate(grid)]
    result = Result(format=1, backend="other", dispatch=grid[0], combine=grid[0], trials=trials)
    page = page_of(benchmark(result=result))
    assert sorted(page.cells("heat")) == [*(f"{100 + index} us" for index in range(1, len(grid))), "winner, 100 us"]
    assert page.source.count(f'"corner">{corner}<') == max(panels, 1)
    assert page.source.count("<details") == panels
    assert ("10 SMs, BURST 2" in page.text) == (count == 3)
    assert " ".join(["dispatch num_sms=2", *(f"{name}=2" for name in names)]) in capsys.readouterr().out
    assert all(f">{name.upper()}</th>" in page_of(result).source for name in names)
