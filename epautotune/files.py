"""Reading text as people save it, and writing files that are never seen half written."""

import codecs
import os
import uuid
from pathlib import Path

from epautotune.errors import InputError

MB = 2**20

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: str | os.PathLike[str], limit_mb: int) -> str:
    """The file's text with `\\n` line ends, whatever its byte-order mark, encoding and line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit_mb * MB + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({_reason(error)}). Check the path.") from None
    if len(data) > limit_mb * MB:
        raise InputError(f"{path}: larger than the limit of {limit_mb} MB for this kind of file. Check the path.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if not encoding.startswith("utf-8"):
            raise InputError(f"{path}: broken {encoding} at byte {error.start}. Save it again as UTF-8.") from None
        text = data.decode("cp1252", errors="replace").removeprefix("ï»¿")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark: every other byte of ASCII text is zero.
    even, odd = data[0:200:2], data[1:200:2]
    if 2 * odd.count(0) > len(odd) and not even.count(0):
        return "utf-16-le"
    if 2 * even.count(0) > len(even) and not odd.count(0):
        return "utf-16-be"
    return "utf-8"


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Readers, on any node of a shared file system, see the old file or the whole new one. Raises OSError."""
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


def _is_stream(path: Path) -> bool:
    """A device or pipe, such as /dev/stdout, which a rename would destroy."""
    return path.is_char_device() or path.is_fifo()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse an output path before the work that would fill it is done."""
    target = Path(path).absolute()
    try:
        if target.is_dir():
            raise InputError(f"{path}: is a folder. Name the file to write.")
        if _is_stream(target):
            return
        folder = next(parent for parent in target.parents if parent.exists())
        if folder.is_dir() and os.access(folder, os.W_OK | os.X_OK):
            return
        reason = f"{folder} is not a writable folder"
    except OSError as error:
        reason = _reason(error)
    raise InputError(f"{path}: cannot be written ({reason}). Choose another path.")
