import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epautotune.cli.main import main
from epautotune.errors import InputError
from epautotune.sweeps import log
from epautotune.sweeps.log import read_log
from epautotune.sweeps.sweep import Row, read_sweep

K1, K2 = "SMs {0}, NVL chunk {1}", "SMs {0}, NVL chunk {1}, RDMA chunk {2}"
V, RV = "{5:.2f} GB/s (NVL)", "{4:.2f} GB/s (RDMA), {5:.2f} GB/s (NVL)"
# Each revision's trial line, and its Best line where that differs.
FORMATS = {
    "intranode, bandwidth": (f"{K1}: {V} ", f"{K1}, {V}"),
    "intranode, avg_t": (f"{K1}: {V}, avg_t: {{3:.2f}} us", f"{K1}, {V}, t: {{3:.2f}} us"),
    "intranode": (f"{K1}: {V}, {{3:.2f}} us", f"{K1}: {V}, t: {{3:.2f}} us"),
    "internode, bandwidth": (f"{K2}: {RV} ", None),
    "internode, transmit": (f"{K2}, transmit: {{3:.2f}} us, notify: 96.07 us, BW: {RV} ", None),
    "internode": (f"{K2}: 81 + {{3:.0f}} us, {RV} ", f"{K2}, 71.31 + {{3:.2f}} us, {RV}"),
    "no NVLink": ("SMs {0}, RDMA chunk {2}: {4:.2f} GB/s (RDMA), avg_t: {3:.2f} us", None),
}
TITLES = {"dispatch-fp8": "dispatch (FP8)", "dispatch-bf16": "dispatch (BF16)", "combine": "combine"}
HEADER = "[config] num_tokens=4096, hidden=7168, num_topk=8"
PREFIXES = [
    "{node}: ",
    "[1,{node}]<stdout>:",
    "[default{node}]:",
    "gpu-{node}: ",
    "\x1b[36m(Worker pid=4{node}, ip=10.0.0.{node})\x1b[0m ",
    "2025-09-15T10:{minute:02}:{second:02}.{line:06}Z [pod/test-{node}/main] ",
    "[{line:5}.25] node{node} | ",
    "{line}:{node}: ",
]


def printed(style="intranode", num_sms=24, delay_us=0):
    """The lines of one node's run, and the sweeps in them."""
    trial, best = FORMATS[style]
    lines, sweeps = [HEADER], {}
    for phase, title in TITLES.items():
        chunks = range(1, 7) if phase == "combine" else range(4, 16, 2)
        size = 165_000 if phase == "dispatch-fp8" else 320_000
        times = [(chunk, 900 + delay_us + 7 * chunk + 100 * len(sweeps)) for chunk in chunks]
        rows = [(num_sms, n, 4 * n, t, round(size / t / 3, 2), round(size / t, 2)) for n, t in times]
        sweeps[phase] = [Row(*(v if f"{{{i}" in trial else None for i, v in enumerate(row))) for row in rows]
        lines += [f"[tuning] {trial.format(*row)}" for row in rows]
        lines += [f"[tuning] Best {title}: {(best or trial).format(*rows[0])}", ""]
    return lines, sweeps


def noted(imported):
    """The lines that the notes point at."""
    return {int(line) for note in imported.notes for line in re.findall(r"\d+", note.partition(":")[0])}


LINES, SWEEPS = printed()
FP8, BF16, COMBINE = LINES[1:9], LINES[9:17], LINES[17:25]  # six trials, Best and a blank line each


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "test.log"

    def read(lines, encoding="utf-8", end="\n"):
        path.write_bytes(end.join(lines).encode(encoding))
        return read_log(path)

    return read


@pytest.mark.parametrize("style", FORMATS)
def test_every_format(read, style):
    lines, sweeps = printed(style)
    imported = read(lines)
    assert (imported.sweeps, imported.notes) == (sweeps, [])


def test_a_time_in_milliseconds_and_the_default_line(read):
    trial = "[tuning] SMs 24, NVL chunk {}: 300.00 GB/s (NVL) t=0.5ms"
    best = "[tuning] Best combine (BF16): SMs 24, NVL chunk 2: 300.00 GB/s (NVL), time: 0.0005"
    assert read([trial.format(2), trial.format("default"), best]).sweeps == {
        "combine": [Row(24, 2, None, 500, None, 300)]
    }


@pytest.mark.parametrize(
    "change",
    [
        str.upper,
        lambda line: f"> > {line}",
        lambda line: f"- `{line}`<br>",
        lambda line: (
            line.replace(": ", ": **").replace(" (NVL)", "** (NVL\uff09").replace("[", "\\[").replace("]", "\\]")
        ),
        lambda line: line.replace(" ", "\u00a0"),
        lambda line: line.replace("[tuning] ", ""),
        lambda line: line.replace("Best", "64 Best"),
        lambda line: f"{line}\n\nhost:7:9 [0] NCCL INFO Connected ... 12 us",
        lambda line: f"{line}host:7:9 [0] NCCL INFO 12 us",
    ],
)
def test_lines_as_people_paste_them(read, change):
    assert read(map(change, LINES)).sweeps == SWEEPS


@pytest.mark.parametrize(("encoding", "end"), [("utf-16", "\r\n"), ("utf-8-sig", "\r"), ("utf-8", "")])
def test_encodings_and_line_ends(read, encoding, end):
    assert read([f"{line} " for line in LINES[1:]], encoding, end).sweeps == SWEEPS


@settings(max_examples=60)
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from(["", *PREFIXES]),
    st.integers(2, 4),
    st.randoms(use_true_random=True),
)
def test_interleaved_nodes_give_the_slowest(read, style, prefix, nodes, chance):
    runs = [printed(style, delay_us=20 * node) for node in range(nodes)]
    # Labelled nodes may drift apart freely. Without labels they keep in step, give or take a line.
    slack = 50 if prefix else 1.5
    order = [(sorted(i + chance.uniform(0, slack) for i in range(len(LINES))), node) for node in range(nodes)]
    merged = sorted(
        (at * (text != HEADER), node, text) for ats, node in order for at, text in zip(ats, runs[node][0], strict=True)
    )
    lines = [
        prefix.format(node=node, line=line, minute=line // 60, second=line % 60) + text
        for line, (_, node, text) in enumerate(merged, 1)
    ]
    imported = read(lines)
    assert imported.sweeps == runs[-1][1]
    assert imported.notes


@settings(max_examples=150)
@given(st.sampled_from(list(FORMATS)), st.lists(st.integers(0, len(LINES)), min_size=4, max_size=4))
def test_a_cut_log_loses_no_trial_and_puts_none_in_another_phase(read, style, cuts):
    lines, sweeps = printed(style)
    a, b, c, d = sorted(cuts)
    kept = [*lines[a:b], "...", *lines[c:d]]
    trials = sum(line.startswith("[tuning] SMs") for line in kept)
    if not trials:
        with pytest.raises(InputError):
            read(kept)
        return
    imported = read(kept)
    assert sum(map(len, imported.sweeps.values())) == trials
    for name, rows in imported.sweeps.items():
        if name.startswith("unattributed"):
            assert imported.notes
        else:
            assert set(rows) <= set(sweeps[name])


def test_a_gap_that_hides_a_best_line_does_not_join_two_phases(read):
    imported = read([*FP8, BF16[0], "… (snip)", *COMBINE[4:]])
    assert imported.sweeps["dispatch-bf16"] == SWEEPS["dispatch-bf16"][:1]
    assert imported.sweeps["combine"] == SWEEPS["combine"][4:]
    assert noted(imported) == {9}


def test_unmarked_cuts(read):
    assert read([*FP8[:3], *BF16[3:]]).sweeps == {
        "dispatch-bf16": SWEEPS["dispatch-bf16"][3:],
        "unattributed": SWEEPS["dispatch-fp8"][:3],
    }
    late_combine = [f"[tuning] SMs 24, NVL chunk {chunk}: 320.00 GB/s (NVL), 1000.00 us" for chunk in (14, 15)]
    assert list(read([*FP8, *BF16[:3], *late_combine, COMBINE[6]]).sweeps) == ["dispatch-fp8", "unattributed"]


def test_trials_before_a_gap_are_fp8_only_if_they_moved_its_bytes(read):
    assert read([*FP8[:3], "...", FP8[6]]).sweeps == {"dispatch-fp8": SWEEPS["dispatch-fp8"][:3]}
    assert read([*BF16[:3], "...", FP8[6]]).sweeps == {"unattributed": SWEEPS["dispatch-bf16"][:3]}


def test_without_best_lines_the_phases_are_kept_apart_and_unnamed(read):
    imported = read([line for line in LINES if "Best" not in line])
    assert imported.sweeps == dict(
        zip(["unattributed", "unattributed-2", "unattributed-3"], SWEEPS.values(), strict=True)
    )


def test_runs_at_other_sm_counts_join_and_repeats_do_not(read):
    (more_lines, more), (again_lines, again) = printed(num_sms=32), printed(delay_us=50)
    sweeps = read([*LINES, *more_lines, *again_lines, *LINES]).sweeps
    assert sweeps == {name: SWEEPS[name] + more[name] for name in TITLES} | {
        f"{name}-2": again[name] for name in TITLES
    }


def test_other_workloads_and_other_files_are_kept_apart(read):
    assert len(read([*LINES, HEADER.replace("7168", "4096"), *printed(num_sms=32)[0][1:]]).sweeps) == 6
    assert len(read([f"{name}.log:{line}" for name in "ab" for line in LINES]).sweeps) == 6


@pytest.mark.parametrize("labels", [("", ""), ("(pid=1) ", "(pid=2) ")])
def test_other_bytes_are_another_workload_where_no_header_says_so(read, labels):
    trial, best = "[tuning] SMs {}, NVL chunk 1: {}.00 GB/s (NVL), 500.00 us", COMBINE[6]
    runs = [[trial.format(24, 320), best], [trial.format(8, 90), best]]
    sweeps = read([label + line for label, run in zip(labels, runs, strict=True) for line in run]).sweeps
    assert {stem: [row.num_sms for row in rows] for stem, rows in sweeps.items()} == {"combine": [24], "combine-2": [8]}


def test_a_line_cut_anywhere_gives_no_wrong_figure(read):
    lines, sweeps = printed("internode")
    for length in range(9, len(lines[2])):
        imported = read([lines[1], lines[2][:length]])
        cut = [row for rows in imported.sweeps.values() for row in rows][1:]
        assert cut or 2 in noted(imported)
        for row in cut:
            assert all(value in (None, whole) for value, whole in zip(row, sweeps["dispatch-fp8"][1], strict=True))


def test_sweeps_beyond_the_limit_are_reported(read, monkeypatch):
    monkeypatch.setattr(log, "LIMIT_SWEEPS", 2)
    imported = read(LINES)
    assert len(imported.sweeps) == 2
    assert noted(imported) == {18}


@given(st.lists(st.sampled_from([*" ".join(LINES[:2] + LINES[7:8]).split(" "), "\n", "...", "0", "default", "\u0663"])))
def test_no_jumble_of_words_loses_a_whole_line_after_it(read, words):
    imported = read([*words, "\n", *LINES[:2]], end=" ")
    assert any(SWEEPS["dispatch-fp8"][0][:2] == row[:2] for rows in imported.sweeps.values() for row in rows)


def test_command_writes_files_that_replay_reads(tmp_path, capsys):
    (tmp_path / "test.log").write_text("\n".join(LINES))
    assert main(["import", str(tmp_path / "test.log"), "-o", str(tmp_path / "out")]) == 0
    assert "combine.csv: 6 settings" in capsys.readouterr().out
    for name, rows in SWEEPS.items():
        assert list(read_sweep(tmp_path / f"out/{name}.csv").times_us.values()) == [row.time_us for row in rows]
    assert main(["import", str(tmp_path / "test.log"), "-o", str(tmp_path / "test.log")]) == 2
    assert main(["import", str(tmp_path / "out/combine.csv"), "-o", str(tmp_path / "none")]) == 2
    assert not (tmp_path / "none").exists()
