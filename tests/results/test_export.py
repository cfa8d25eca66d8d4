import json
import subprocess
import sys

import pytest

from tests.double.fresh import fresh_deep_ep
from tests.frameworks.winners import V1, V2, changed, tuned_for, write
from tests.support.command import epautotune


def hints(config):
    return config.get_nvl_buffer_size_hint(14336, 16), config.get_rdma_buffer_size_hint(14336, 16)


def test_sglang_gets_the_keywords_of_config(tmp_path):
    done = epautotune("export", write(tmp_path, tuned_for(V1, 16, hidden=7168)), "--to", "sglang")
    exported = json.loads(done.stdout)
    assert list(exported) == ["normal_dispatch", "normal_combine"]
    assert exported["normal_combine"] == {
        "num_sms": 32,
        "num_max_nvl_chunked_send_tokens": 3,
        "num_max_nvl_chunked_recv_tokens": 288,
        "num_max_rdma_chunked_send_tokens": 16,
        "num_max_rdma_chunked_recv_tokens": 128,
    }
    with fresh_deep_ep():
        import deep_ep

        nvl, rdma = map(max, *(hints(deep_ep.Config(**block)) for block in exported.values()))
    assert f"16 ranks, 8 tokens a rank and hidden size 7168; the Buffer needs {nvl} NVL bytes and {rdma}" in done.stderr
    assert "warning: tuned for training" in done.stderr


def test_the_python_lines_run(tmp_path):
    done = epautotune("export", write(tmp_path, tuned_for(V1, 16, mode="inference")), "--to", "python")
    names = {}
    with fresh_deep_ep():
        exec(done.stdout, names)
        for op in ("dispatch", "combine"):
            assert hints(names[f"{op}_config"]) == hints(names["deep_ep"].Config(*V1[op].values()))
    assert names["num_qps_per_rank"] == 32
    assert "warning" not in done.stderr


@pytest.mark.parametrize(("num_ranks", "num_sms", "code"), [(8, 32, 0), (16, 24, 0), (16, 32, 2)])
def test_megatron_gets_v1s_sm_count_unless_it_lacks_the_queue_pairs(tmp_path, num_ranks, num_sms, code):
    result = write(tmp_path, tuned_for(changed(V1, num_sms=num_sms), num_ranks))
    done = epautotune("export", result, "--to", "megatron", code=code)
    assert (f'"--moe-flex-dispatcher-num-sms {num_sms}"' in done.stdout) == (code == 0)


def test_v2_exports_call_arguments_without_torch(tmp_path):
    code = "import sys; from epautotune.cli.main import main; main(); assert not {'torch', 'numpy'} & set(sys.modules)"
    command = [sys.executable, "-c", code, "export", write(tmp_path, V2), "--to", "python"]
    done, names = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60), {}
    exec(done.stdout, names)
    assert (names["dispatch_arguments"], names["combine_arguments"]) == (V2["dispatch"], V2["combine"])
    assert "does not say which rank count" in done.stderr


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (V2, "Set SGLANG_DEEPEP_V2_NUM_SMS=32"),
        ({**V1, "backend": "torch"}, "tuned on the torch back end"),
        (changed(V1, rdma_chunk=65), "the RDMA chunk must be 1 to 64"),
    ],
)
def test_what_sglang_cannot_use_is_refused(tmp_path, result, message):
    done = epautotune("export", write(tmp_path, result), "--to", "sglang", code=2)
    assert message in done.stderr and done.stdout == ""
