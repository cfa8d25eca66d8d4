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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "é", "# ÀÉÎÕÜ \na = 1\n", "café “noir” €5 ", "«a»\n" + "\x1b[32m24 SMs\x1b[0m\n" * 400]
)
def test_text_that_looks_unlike_any_language_reads_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file", 1) == text


def test_a_log_with_a_torn_character_keeps_its_figures(tmp_path):
    (tmp_path / "file").write_bytes("▏▏".encode()[:-1] + b"\n24 SMs: 153.2 GB/s\n")
    assert read_text(tmp_path / "file", 1).endswith("\n24 SMs: 153.2 GB/s\n")
