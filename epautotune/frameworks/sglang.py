"""An SGLang plugin. SGLang calls `register` in each of its processes; it does nothing unless a variable is set."""

from epautotune.frameworks.serving import serve


def register() -> None:
    serve()
