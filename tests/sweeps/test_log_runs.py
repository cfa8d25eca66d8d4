import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epautotune.cli.main import main
from epautotune.errors import InputError
from epautotune.sweeps.log import read_log
from epautotune.sweeps.sweep import Row
from tests.sweeps.test_log import PREFIXES, noted, printed

CASES = {"2.1": "do_handle_copy=1, expert_alignment=128", "2.5": "expert_alignment=128"}
# By the mark and label that DeepEP prints: the time at 10 SMs on the fastest rank.
CALLS = {
    ("*", "dispatch"): 300,
    ("-", "expanded dispatch"): 320,
    ("#", "cached dispatch"): 280,
    ("@", "combine"): 500,
    ("+", "reduced combine"): 540,
}


def v2_run(num_sms, release="2.1", tokens=512, cases=((1, 0), (0, 0))):
    """List (rank, line) for two nodes of two ranks. A case is FP8 and a delay. Rank 2 is the slowest, by 3 us."""
    lines = []
    for rank in (0, 2):
        shape = [
            "Config:",
            " > Ranks: 2 x 2",
            " > Experts: 4/64",
            f" > Tokens: {tokens - rank} (max: {tokens}), hidden: 2048",
        ]
        lines += [(rank, text) for text in (*shape, f" > #SM: {num_sms}, #QPs: {num_sms + 1}/65", "")]
    for fp8, delay_us in cases:
        lines += [
            (rank, f" > Testing with {CASES[release]}, use_fp8_dispatch={fp8}, num_bias=0 ...") for rank in (0, 2)
        ]
        for (mark, label), base_us in CALLS.items():
            halved = 1 + (fp8 and "dispatch" in label)
            for late_us, rank in enumerate((1, 3, 0, 2)):
                time_us, num_bytes = base_us * 10 / num_sms / halved + late_us + delay_us, tokens * 4096 // halved
                figures = f"{40 - late_us} GB/s (SO), {90 - late_us} GB/s (SU), {time_us:.3f} us, {num_bytes} bytes"
                lines.append((rank, f"   {mark} EP: {rank:3}/4 | {label}: {figures} | copy: 999 GB/s, 7777.000 us"))
    return lines


def texts(lines):
    return [text for _, text in lines]


def read(tmp_path, lines, num_sms=None):
    (tmp_path / "test.log").write_text("\n".join(lines))
    return read_log(tmp_path / "test.log", num_sms=num_sms)


def times(imported):
    return {stem: {row.num_sms: row.time_us for row in rows} for stem, rows in imported.sweeps.items()}


TWO_RUNS = {
    "dispatch-fp8": {10: 153, 20: 78},
    "expanded-dispatch-fp8": {10: 163, 20: 83},
    "cached-dispatch-fp8": {10: 143, 20: 73},
    "dispatch-bf16": {10: 303, 20: 153},
    "expanded-dispatch-bf16": {10: 323, 20: 163},
    "cached-dispatch-bf16": {10: 283, 20: 143},
    "combine": {10: 503, 20: 253},
    "reduced-combine": {10: 543, 20: 273},
}


@pytest.mark.parametrize("release", CASES)
def test_v2_gives_the_slowest_rank_at_each_sm_count_and_replays(tmp_path, capsys, release):
    imported = read(tmp_path, texts(v2_run(20, release) + v2_run(10, release)))
    assert times(imported) == TWO_RUNS and imported.sweeps["combine"][0] == Row(10, None, None, 503, 37, 87)
    assert main(["import", str(tmp_path / "test.log"), "-o", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["replay", str(tmp_path / "combine.csv"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["best"]["time_us"], found["runs"][0]["num_sms"]) == (253, 20)


@pytest.mark.parametrize("prefix", ["", *PREFIXES])
@pytest.mark.parametrize("layout", ["as printed", "node after node", "a label for each rank"])
def test_launchers_and_the_order_of_nodes_change_nothing(tmp_path, prefix, layout):
    lines = v2_run(10) + v2_run(20)
    if layout == "node after node":
        lines.sort(key=lambda line: line[0] // 2)
    per_label = 1 if layout == "a label for each rank" else 2
    labelled = [
        prefix.format(node=rank // per_label, line=n, minute=n // 60, second=n % 60) + text
        for n, (rank, text) in enumerate(lines, 1)
    ]
    assert times(read(tmp_path, labelled)) == TWO_RUNS


def test_labelled_nodes_may_lag_and_ranks_may_share_a_line(tmp_path):
    lines = v2_run(10) + v2_run(20)
    nodes = [[f"{node}: {text}" for rank, text in lines if rank // 2 == node] for node in (0, 1)]
    assert times(read(tmp_path, nodes[0][:40] + nodes[1][:20] + nodes[0][40:] + nodes[1][20:])) == TWO_RUNS
    flat = texts(lines)
    assert times(read(tmp_path, map("".join, zip(flat[::2], flat[1::2], strict=True)))) == TWO_RUNS


def test_the_profilers_unfinished_lines_change_nothing(tmp_path):
    lines = texts(v2_run(10) + v2_run(20))
    glued = [f"USDT: 7:7 profiler_stop{line}" if re.search("#SM|Testing|2/4", line) else line for line in lines]
    assert times(read(tmp_path, glued)) == TWO_RUNS


def test_a_file_for_each_node_and_run_and_no_count_passes_between_files(tmp_path):
    for num_sms in (10, 20):
        for node in (0, 1):
            own = [text for rank, text in v2_run(num_sms) if rank // 2 == node]
            (tmp_path / f"{num_sms}-{node}.log").write_text("\n".join(own))
    (tmp_path / "scrap.log").write_text(v2_run(40)[-1][1])
    imported = read_log(*sorted(tmp_path.glob("*.log")))
    assert times(imported) == TWO_RUNS and "--num-sms" in str(imported.notes)


def test_a_burst_in_one_case_does_not_count(tmp_path):
    imported = read(tmp_path, texts(v2_run(10, cases=[(1, 900), (1, 0), (1, 2)])))
    assert times(imported)["dispatch-fp8"] == {10: 155} and imported.notes


def test_repeats_and_other_workloads_stay_apart_and_a_second_paste_is_dropped(tmp_path):
    first, again, other = v2_run(10, cases=[(1, 0)]), v2_run(10, cases=[(1, 50)]), v2_run(20, tokens=64, cases=[(1, 0)])
    imported = read(tmp_path, texts(first + first + again + other))
    assert [times(imported).get(f"combine{end}") for end in ("", "-2", "-3", "-4")] == [
        {10: 503},
        {10: 553},
        {20: 253},
        None,
    ]
    assert {2 * len(first) + 15, 3 * len(first) + 15} <= noted(imported)


def test_v1_and_v2_in_one_log_overwrite_nothing(tmp_path):
    v1_lines, v1_sweeps = printed()
    imported = read(tmp_path, v1_lines + texts(v2_run(10)))
    assert imported.sweeps["combine"] == v1_sweeps["combine"] and times(imported)["combine-2"] == {10: 503}


def test_an_excerpt_needs_its_sm_count_and_keeps_dtypes_apart(tmp_path):
    lines = [text for text in texts(v2_run(10)) if "| dispatch" in text]
    with pytest.raises(InputError, match="--num-sms"):
        read(tmp_path, lines)
    expected = {"dispatch": {10: 153}, "dispatch-2": {10: 303}}
    assert times(read(tmp_path, lines, 10)) == expected
    assert times(read(tmp_path, ["+ python tests/elastic/test_ep.py --num-sms 10", *lines])) == expected


def test_missing_ranks_and_torn_lines_are_named(tmp_path):
    lines = texts(v2_run(10, cases=[(1, 0)]))
    imported = read(tmp_path, [*lines[:17], lines[17][:62]])
    assert times(imported) == {"dispatch-fp8": {10: 152}}
    assert noted(imported) == {15, 18}


def hybrid_run(scale=1, tags="", size=1):
    lines, links = [], [(link, f"{gbps * size / scale:.2f}") for link, gbps in (("NVL", 250), ("RDMA", 50))]
    for dtype, base_us in (("BF16", 800), ("FP8", 400)):
        lines.append(f"=== Torch API Benchmark ({dtype}, 16 ranks) ===")
        lines.append("  Non-permute:  dispatch = dispatch_kernel + d2d + misc")
        combine = f" ({dtype}{tags})" * bool(tags)
        for label, time_us in ((f"dispatch ({dtype}{tags})", base_us), (f"combine+unpermute{combine}", 1600)):
            spread = f"{time_us * scale:.1f} us [min=1.0, max={1.25 * time_us * scale:.1f}]"
            lines += [f"{label + ':':48} {gbps} GB/s ({link}), t: {spread}, bytes: 1 MB" for link, gbps in links]
        spread = f"{base_us * scale / 2:.1f} us [min=1.0, max={base_us * scale * 0.625:.1f}]"
        lines += [
            f"fused dispatch+permute kernel ({dtype}{tags})({link}): {gbps} GB/s, avg_t={spread}"
            for link, gbps in links
        ]
    return lines


@pytest.mark.parametrize("tags", ["", ", probs=True"])
def test_hybrid_ep_takes_its_sm_counts_from_the_echoed_command(tmp_path, tags):
    command = "+ NUM_SMS_DISPATCH={} NUM_SMS_COMBINE={} python tests/test_hybrid_ep.py"
    imported = read(
        tmp_path, [command.format(8, 12), *hybrid_run(2, tags), command.format(16, 24), *hybrid_run(1, tags)]
    )
    assert times(imported) == {
        "dispatch-bf16": {8: 2000, 16: 1000},
        "dispatch-fp8": {8: 1000, 16: 500},
        "unpermute-combine": {12: 4000, 24: 2000},
        "fused-permute-kernel-dispatch-bf16": {8: 1000, 16: 500},
        "fused-permute-kernel-dispatch-fp8": {8: 500, 16: 250},
    }
    assert {row[4:] for rows in imported.sweeps.values() for row in rows} == {(20, 100), (40, 200)}


@pytest.mark.parametrize(
    ("usual", "other", "size"),
    [
        ("", "", 2048 / 7168),
        ("HIDDEN_DIM=7168", "HIDDEN_DIM=6656", 6656 / 7168),
        ("HIDDEN_DIM=7168 NUM_TOKENS_PER_RANK=4096", "HIDDEN_DIM=3584 NUM_TOKENS_PER_RANK=8192", 1),
        ("export TOPK=8\n+", "export TOPK=6\n+", 1),
    ],
)
def test_hybrid_ep_runs_of_another_workload_are_another_sweep(tmp_path, usual, other, size):
    lines = []
    for num_sms, shape, own_size in ((16, usual, 1), (8, other, size), (24, usual, 1)):
        command = f"+ {shape} NUM_SMS_DISPATCH={num_sms} NUM_SMS_COMBINE={num_sms} python tests/test_hybrid_ep.py"
        lines += [command, *hybrid_run(16 / num_sms, size=own_size)]
    found = times(read(tmp_path, lines))
    assert len(found) == 10
    assert all(list(curve) == ([8] if stem.endswith("-2") else [16, 24]) for stem, curve in found.items())


def test_v2_runs_of_another_workload_are_another_sweep_without_their_headers(tmp_path):
    lines = []
    for num_sms, tokens in ((10, 512), (40, 64), (20, 512)):
        own = [text for text in texts(v2_run(num_sms, tokens=tokens)) if "| combine" in text]
        lines += [f"+ python test_ep.py --num-sms {num_sms}", *own]
    assert times(read(tmp_path, lines)) == {"combine": {10: 503, 20: 253}, "combine-2": {40: 128}}


def test_hybrid_ep_prints_no_sm_count_and_no_start_of_a_run(tmp_path):
    with pytest.raises(InputError, match="--num-sms"):
        read(tmp_path, hybrid_run())
    found = times(read(tmp_path, hybrid_run() + hybrid_run(2), 24))
    assert (found["unpermute-combine"], found["unpermute-combine-2"]) == ({24: 2000}, {24: 4000})


def test_early_hybrid_ep_has_a_line_for_each_rank(tmp_path):
    lines = []
    for rank, late in enumerate((0, 9, 4)):
        lines += [
            f"[rank {rank}] HybridEP dispatch torch API (FP8): 300.00 GB/s (NVL), t: {400 + late}.00 us",
            f"[rank {rank}] HybridEP dispatch kernel(NVL) (FP8): 400.00 GB/s, avg_t={300 + late}.00 us | "
            f"HybridEP combine kernel(NVL): 350.00 GB/s, avg_t={700 - late}.00 us",
            f"[rank {rank}] Dispatch bandwidth: 11.00 GB/s, avg_t=999.00 us",  # the low-latency test's
        ]
    expected = {"dispatch-fp8": {32: 409}, "kernel-dispatch-fp8": {32: 309}, "kernel-combine": {32: 700}}
    assert times(read(tmp_path, lines, 32)) == expected


@given(st.lists(st.tuples(st.sampled_from(texts(v2_run(10)) + hybrid_run()), st.integers(0, 200)), max_size=20))
def test_any_scraps_give_timed_rows_or_a_message(tmp_path_factory, scraps):
    try:
        imported = read(tmp_path_factory.getbasetemp(), [text[:end] for text, end in scraps], 4)
    except InputError as error:
        assert "test.log" in str(error)
    else:
        assert all(row.num_sms and row.time_us for rows in imported.sweeps.values() for row in rows)
