"""Reading text as people save it, and writing files that are never seen half written."""

import contextlib
import fcntl
import json
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from epautotune.errors import EpautotuneError, InputError

MB = 2**20


def read_text(path: str | os.PathLike[str], limit_mb: int) -> str:
    """Return the text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with `\\n` line ends."""
    from charset_normalizer import from_bytes  # which the workers, that read no text, need not wait for

    try:
        with open(path, "rb") as file:
            data = file.read(limit_mb * MB + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({_reason(error)}). Check the path.") from None
    if len(data) > limit_mb * MB:
        raise InputError(f"{path}: larger than the limit of {limit_mb} MB for this kind of file. Check the path.")
    # The first of these that fits is taken. The library's own ranking reads coloured UTF-8 logs as something else.
    encodings = [json.detect_encoding(data).removesuffix("-sig").replace("-", "_"), "cp1252", "latin_1"]
    matches = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    text = str(min(matches, key=lambda match: encodings.index(match.encoding)))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Write so that readers on any node see the old file or the whole new one. Raises OSError."""
    data = content.encode() if isinstance(content, str) else content
    if _is_stream(Path(path)):
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], kind: type[EpautotuneError] = InputError) -> Iterator[None]:
    """Turn the block's failure to write a file that the user named into a message."""
    try:
        yield
    except OSError as error:
        raise kind(f"{path}: cannot be written ({_reason(error)}). Choose another path.") from None


def _is_stream(path: Path) -> bool:
    """Tell a device or pipe, such as /dev/stdout, which a rename would destroy."""
    return path.is_char_device() or path.is_fifo()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse an output path before the work that would fill it is done."""
    target = Path(path).absolute()
    with writing(path):
        if target.is_dir():
            raise InputError(f"{path}: is a folder. Name the file to write.")
        folder = next(parent for parent in target.parents if parent.exists())
        if not (_is_stream(target) or (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK))):
            raise OSError(f"{folder} is not a writable folder")


def try_lock(file: IO[str]) -> bool:
    """Take the kernel's lock, which ends with its process as a lock file would not. False if another holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks
    return True
