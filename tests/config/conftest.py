import pytest

from epautotune.config.load import load_config
from epautotune.errors import InputError


@pytest.fixture
def load(tmp_path):
    """`load(content, *overrides, name=...)` saves text or bytes, and loads the file."""

    def load(content, *overrides, name="train.toml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, overrides)

    return load


@pytest.fixture
def refusal(load):
    """Like `load`, but gives the message of the error, which must be one short line."""

    def refusal(*args, **kwargs):
        with pytest.raises(InputError) as caught:
            load(*args, **kwargs)
        message = str(caught.value)
        assert "\n" not in message
        assert len(message) < 700
        return message

    return refusal
