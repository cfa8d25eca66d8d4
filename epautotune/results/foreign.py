"""Settings in other tools' forms, as result documents: what `export` writes, and what users wrote without it."""

from typing import Any

from epautotune.errors import InputError
from epautotune.results.statements import Statement
from epautotune.space.stated import Stated
from epautotune.transports.registry import TRANSPORTS

FORM_TITLES = {"sglang": "SGLang's settings", "megatron": "Megatron's settings", "python": "Python lines"}


def foreign_document(found: list[Statement], origin: object) -> dict[str, Any] | None:
    """Return a result's keys, less its format, or None if no transport finds settings of its own."""
    stated, documents = Stated(found), list[dict[str, Any]]()
    try:
        for transport in TRANSPORTS.values():
            if imported := transport.read_exported(stated):
                built_with = stated.table("buffer_arguments") if "buffer_arguments" in stated else {}
                options = {name: built_with[name] for name in transport.options if name in built_with}
                facts = {"backend": transport.name, "imported_from": imported.form, "notes": list(imported.notes)}
                documents.append(dict(imported.knobs.items(), **facts, options=options or None))
    except InputError as error:
        raise InputError(f"{origin}: {error}.") from None
    if len(documents) > 1:
        names = " and ".join(document["backend"] for document in documents)
        raise InputError(f"{origin}: has settings for {names}. Keep those of one back end.")
    return documents[0] if documents else None
