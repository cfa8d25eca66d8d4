import logging
import sys

import pytest

from epautotune.space.settings import Setting
from epautotune.tuning.tuner import open_progress


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_file_plain_lines(terminal, capsys, caplog, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with caplog.at_level(logging.INFO, "epautotune"), open_progress(verbose=False, bar=True) as progress:
        progress.phase("searching", 4)
        progress.timed(Setting.of("dispatch", 8, nvl_chunk=2), [1.0])
    assert ("searching: dispatch num_sms=8 nvl_chunk=2" in capsys.readouterr().err) == terminal
    assert caplog.messages == ([] if terminal else ["searching among 4 candidates"])
