import os

import pytest

from epautotune.errors import InputError
from epautotune.files import check_writable, read_text, write_atomically


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    write_atomically(tmp_path / "new" / "r.json", "old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "new" / "r.json", "new")
    assert {path.name: path.read_text() for path in (tmp_path / "new").iterdir()} == {"r.json": "old"}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_atomically(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "text"


def test_an_output_below_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="not a writable folder"):
        check_writable(tmp_path / "file" / "r.json")


def test_an_endless_file_is_refused_at_the_limit():
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_text("/dev/zero", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_reads_the_same_however_it_is_saved(tmp_path, encoding):
    (tmp_path / "file").write_bytes("# 配置\r\ndonnées\r".encode(encoding))
    assert read_text(tmp_path / "file", 1) == "# 配置\ndonnées\n"


@pytest.mark.parametrize(
    "data",
    [
        "données\n".encode() + b"caf\xe9 \x93noir\x94\n",
        "données\n".encode("utf-8-sig") + b"caf\xe9 \x93noir\x94\n",
        "données\r\ncafé “noir”\r\n".encode("cp1252"),
    ],
)
def test_a_windows_byte_is_read_as_such_and_spoils_nothing_else(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert read_text(tmp_path / "file", 1) == "données\ncafé “noir”\n"
