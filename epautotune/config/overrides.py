"""The texts given to --set."""

from typing import Any

from epautotune.config.keys import schema, sort_keys
from epautotune.config.syntax import parse_toml, parse_yaml
from epautotune.config.values import is_list
from epautotune.errors import InputError
from epautotune.log import logger


def read_override(override: str) -> dict[str, dict[str, Any]]:
    """Parse `table.key=value`. A value needs no quotes, a list no brackets, and `null` or nothing unsets."""
    origin = f"--set {override[:80]}"
    name, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not name:
        raise InputError(f"{origin}: is not of the form TABLE.KEY=VALUE. Write it as in deepep.autotune=true.")
    tables = sort_keys({name: _value(text, origin)}, origin, strict=True).tables
    if not tables:
        logger.warning("%s: has no effect here", origin)
    for table, keys in tables.items():
        for key, value in keys.items():
            if isinstance(value, str) and is_list(schema()[table][key]):
                keys[key] = value.split(",")
    return tables


def _value(text: str, origin: str) -> Any:
    if text.lower() in ("", "null"):
        return None
    if text[0] not in "[{\"'":
        return text
    try:
        return parse_toml(f"value = {text}", origin)["value"]
    except InputError:  # a shell leaves [a, b] of ["a", "b"]
        return parse_yaml(text, origin)
