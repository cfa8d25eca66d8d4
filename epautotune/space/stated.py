"""Settings as other tools' files state them, for a transport to pick its own from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from epautotune.errors import InputError
from epautotune.space.settings import INT_MAX, Op


class Imported(NamedTuple):
    form: str  # as `export --to` names it
    knobs: dict[Op, dict[str, int]]
    notes: Sequence[str] = ()


class Stated:
    """A file's names and their values. Case does not count."""

    def __init__(self, statements: Iterable[tuple[str, Any]]) -> None:
        self._values: dict[str, list[Any]] = {}
        for name, value in statements:
            self._values.setdefault(name.lower(), []).append(value)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._values

    def _get(self, name: str, default: Any = None) -> Any:
        first, *others = self._values.get(name.lower(), [default])
        if any(other != first for other in others):
            raise InputError(f"{name} is set twice, to different values. Keep one of the two")
        return first

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        if name not in self and default is None:
            raise InputError(f"{name} is missing. Add it")
        value = self._get(name, default)
        if type(value) is not int or not least <= value <= INT_MAX:
            raise InputError(f"{name} is {value!r:.40}, not a whole number from {least}. Write the number itself")
        return value

    def table(self, name: str) -> dict[str, Any]:
        if name not in self:
            raise InputError(f"{name} is missing, and both ops need settings. Add it")
        if not isinstance(table := self._get(name), dict):
            raise InputError(f"{name} is {table!r:.40}, not a table of settings. Write them out")
        return table

    def arguments(self, name: str, defaults: Mapping[str, int | None]) -> dict[str, int]:
        """Read a call's whole numbers, in the order of `defaults`. A default of None is required."""
        given = Stated(self.table(name).items())
        absent = [keyword for keyword in defaults if keyword not in given]
        try:
            # Where nothing is left out, an unknown key cannot be a misspelt one.
            if absent and (unknown := [key for key in given._values if key not in defaults and key[:1] not in "_#/"]):
                raise InputError(f"{unknown[0][:60]} is unknown. Remove it, or write one of {', '.join(absent)}")
            return {key: given.count(key, default, least=int(default != 0)) for key, default in defaults.items()}
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
