import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epautotune.errors import InputError
from epautotune.space.settings import Setting
from epautotune.sweeps import sweep
from epautotune.sweeps.sweep import Row, format_sweep, read_sweep

HEADER = "num_sms,nvl_chunk,rdma_chunk,time_us,rdma_gbps,nvl_gbps\n"
CLEAN = HEADER + "24,4,,1943.5,,160.25\n24,6,,924.25,,337.5\n"


def at(nvl_chunk, rdma_chunk=0):
    return Setting.of("dispatch", 24, nvl_chunk=nvl_chunk, rdma_chunk=rdma_chunk)


TIMES = {at(4): 1943.5, at(6): 924.25}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweeps") / "sweep.csv"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sweep(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Sweep of 3 May,,\n\n" + CLEAN.replace("\n", "\n,,,,,\n\n") + "# the end\n",
        CLEAN + CLEAN,
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace(",,", ",N/A,").replace("24,", "24.0,"),
        ",Time (µs),NVL chunk,Num SMs,note\n0,924.25 us,6,24,\n1,1.9435E+03,4,24,slow\n",
        'num_sms,nvl_chunk,time_us\n24,4,"1,943.50"\n24,6,924.25\n',
        'num_sms,nvl_chunk,time_us\n24,4,"1943,5"\n24,6,"924,25"\n',
        "num_sms;nvl_chunk;time_us\n24;4;1.943,50\n24;6;924,25\n",
        "num_sms;nvl_chunk;time_us\n24;4;1\u202f943,50\n24;6;924,25\n",
        CLEAN + "24,8,,,,\n",
    ],
)
def test_files_as_people_save_them(read, content):
    assert read(content) == (TIMES, True)


def test_bandwidths_serve_where_a_time_is_missing(read):
    times_us, timed = read(HEADER + "24,4,8,,50,100\n24,4,12,700,100,200\n")
    assert not timed
    assert times_us[at(4, 8)] == 2 * times_us[at(4, 12)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "num_sms"),
        ("num_sms,nvl_chunk,time_ms\n24,4,1.5\n", "time_us"),
        ("num_sms,time_us,Time us\n", "line 1.*time_us"),
        (HEADER, "time_us"),
        *((CLEAN + f"24,8,,{cell},,\n", "line 4.*time_us") for cell in ("fast", "0", "-5", "1e999", '"900,25"')),
        (CLEAN + "24,8.5,,900,,\n", "line 4.*nvl_chunk"),
        (CLEAN + "0,8,,900,,\n", "line 4.*num_sms"),
        (CLEAN + "24,,,900,,\n", "line 4.*nvl_chunk"),
        (CLEAN + "24,8,,,50,\n", "line 4.*time_us"),
        (CLEAN + "24,8,,900,25,,300,5\n", "line 4"),
        (CLEAN + "24,4,,900,,\n", "line 4.*line 2"),
        ("num_sms;time_us\n8;1,250\n16;980\n", "line 2.*1,250"),
        ("num_sms;time_us\n8;1.250\n16;980\n", "line 2.*1.250"),
        ("num_sms,nvl_chunk,nvl_chunk_size,time_us\n8,1,2,3\n8,1,4,5\n", "line 3"),
    ],
)
def test_refusals_name_the_file_and_the_line(read, content, message):
    with pytest.raises(InputError, match=rf"sweep\.csv.*{message}"):
        read(content)


def test_row_limit(read, monkeypatch):
    monkeypatch.setattr(sweep, "LIMIT_ROWS", 1)
    with pytest.raises(InputError):
        read(CLEAN)


@settings(max_examples=50)
@given(st.dictionaries(st.tuples(*[st.integers(1, 200)] * 3), st.integers(1, 10**8).map(lambda n: n / 100), min_size=1))
def test_round_trip(read, table):
    times_us, _ = read(format_sweep(Row(*knobs, time_us, None, None) for knobs, time_us in table.items()))
    assert {(s.num_sms, s.nvl_chunk, s.rdma_chunk): time_us for s, time_us in times_us.items()} == table


@given(st.text('0123456789.,;"e+- \n\0\u0663', max_size=30))
def test_any_rows_give_times_or_a_message(read, rows):
    try:
        times_us, _ = read("num_sms,time_us\n" + rows)
    except InputError as error:
        assert "sweep.csv" in str(error)
    else:
        assert min(times_us.values()) > 0


def test_a_row_of_units_and_wide_digits_are_read_but_not_another_unit(tmp_path):
    path = tmp_path / "units.csv"
    path.write_text("num_sms,time_us,nvl_gbps\n,[\u00b5s],GB/s\n8,\uff11\uff12\uff0e\uff15,40\n")
    assert list(read_sweep(path).times_us.values()) == [12.5]
    path.write_text("num_sms,time_us\n,ms\n8,12.5\n")
    with pytest.raises(InputError, match=r"line 2.*'ms'"):
        read_sweep(path)


def test_falling_back_on_bandwidths_is_said(tmp_path, caplog):
    (tmp_path / "hole.csv").write_text("num_sms,time_us,nvl_gbps\n8,,40\n16,10,80\n")
    assert not read_sweep(tmp_path / "hole.csv").timed and "hole.csv" in caplog.text
