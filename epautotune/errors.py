"""The errors that users see. Each message names the cause and the remedy."""


class EpautotuneError(Exception):
    """Base of every error raised on purpose."""

    exit_code = 1


class InputError(EpautotuneError, ValueError):
    """A file, argument or shape that cannot be used."""

    exit_code = 2


class RunError(EpautotuneError, RuntimeError):
    """The input was fine, but the installation, a peer or the run itself failed."""
