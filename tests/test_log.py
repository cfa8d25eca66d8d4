import io
import logging

from epautotune.log import ensure_visible, logger


def test_each_line_appears_once_wherever_the_application_listens(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "level", logger.level)
    ensure_visible()
    ensure_visible()
    logger.warning("before")
    for owner in (logging.root, logger):
        handler = logging.StreamHandler(io.StringIO())
        owner.addHandler(handler)
        logger.warning("during")
        owner.removeHandler(handler)
        assert handler.stream.getvalue() == "during\n"
    logger.warning("after")
    assert capsys.readouterr().err == "epautotune: warning: before\nepautotune: warning: after\n"
