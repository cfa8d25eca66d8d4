"""Finds the tuning lines of DeepEP's own tests in a log, whatever launchers and Markdown did to them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice, pairwise
from typing import Literal, NamedTuple
from unicodedata import normalize

from epautotune.sweeps.sweep import Row

FP8, BF16, COMBINE = "dispatch-fp8", "dispatch-bf16", "combine"

# Every repeat is bounded, which keeps reading linear whatever a line holds.
_S, _INT, _NUM = r"\s{0,9}", r"\d{1,9}(?![\d.])", r"\d{1,12}(?:\.\d{1,20})?"
_NEXT = r"[\s,:;|]{0,12}"
_ENTRY = re.compile(
    rf"sms{_S}(?P<sms>{_INT})(?={_NEXT}(?:nvl|rdma){_S}chunk)"
    rf"(?:{_NEXT}nvl{_S}chunk{_S}(?P<nvl_chunk>{_INT}|default))?"
    rf"(?:{_NEXT}rdma{_S}chunk{_S}(?P<rdma_chunk>{_INT}))?"
    rf"(?:{_NEXT}(?:transmit:|{_NUM}{_S}\+){_S}(?P<transmit_us>{_NUM}){_S}[uμ]s)?"
    rf"(?:{_NEXT}notify:{_S}{_NUM}{_S}[uμ]s)?(?:{_NEXT}bw:)?"
    rf"(?:{_NEXT}(?P<rdma_gbps>{_NUM}){_S}gb/s{_S}\(rdma\))?"
    rf"(?:{_NEXT}(?P<nvl_gbps>{_NUM}){_S}gb/s{_S}\(nvl\))?"
    rf"(?:{_NEXT}(?:avg_t:|t:)?{_S}(?P<time_us>{_NUM}){_S}[uμ]s)?"
    rf"(?:{_NEXT}t=(?P<time_ms>{_NUM})ms)?"
)
_BEST = re.compile(rf"best{_S}(dispatch|combine){_S}(?:\((\w{{1,12}})\))?{_NEXT}$")
_HEADER = re.compile(r"\[config\] ?(num_tokens=\d{1,9}(?:, ?\w{1,20}=\d{1,9}){0,9})")
_GAP = re.compile(
    r"\W{0,12}?(\.\.\.|。。|⋮|```|~~~|(\d{1,9} lines )?(snip|omitted|truncated|skipped|cut)\b|中间省略|省略)"
)
_MARKUP = re.compile(r"\x1b\[[\d;]{0,20}[a-z]|[*`\\\x00\u200b\ufeff]|</?(?:b|br|p|code|pre|strong) ?/?>|&gt;")
_CLOCK = re.compile(
    r"\d{2,4}[-/.]\d\d[-/.]\d{2,4}t?|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) {1,2}\d\d?\b"
    r"|\b(?:mon|tue|wed|thu|fri|sat|sun)\b|\b[iwef]\d{4}\b|\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:z|[-+]\d\d:?\d\d)?"
    r"|(?<![\w.])\d+\.\d+s?(?![\w.])|\b\d{10,}\b"
)
PREFIX_CHARS = 200


class Event(NamedTuple):
    kind: Literal["trial", "default", "best", "header", "gap", "unreadable"]
    line: int
    source: str = ""  # the launcher's label, which tells nodes apart
    row: Row | None = None
    text: str = ""  # the phase that a Best line names, or a header's workload


def events(text: str) -> Iterator[Event]:
    found = _scan(text)
    first = list(islice(found, 400))
    # `grep -n` and `cat -n` put a number where srun puts its label, but theirs never repeats.
    heads = [event.source.partition(" ")[0] for event in first if event.row]
    numbered = len(heads) > 4 and all(map(str.isdecimal, heads)) and all(int(a) < int(b) for a, b in pairwise(heads))
    for event in chain(first, found):
        yield event._replace(source=event.source.partition(" ")[2]) if numbered else event


def _scan(text: str) -> Iterator[Event]:
    for number, match in enumerate(re.finditer("(?m)^.*", text), 1):  # lazily, so that a large log is not held twice
        line = match[0].lower()
        if "chunk" in line or "tuning]" in line or "[config" in line:
            yield from _parse(number, plain(line))
        elif line and _GAP.match(normalize("NFKC", line[:40])):
            yield Event("gap", number)


def _parse(number: int, line: str) -> Iterator[Event]:
    if header := _HEADER.search(line):
        yield Event("header", number, source_of(line[: header.start()][-PREFIX_CHARS:]), text=header[1])
    end = 0
    for entry in _ENTRY.finditer(line):  # nodes that share a file can share a line
        before, end = line[max(end, entry.start() - PREFIX_CHARS) : entry.start()], entry.end()
        best = _BEST.search(before) if "best" in before else None
        prefix, tag, _ = before.rpartition("[tuning]")
        source = source_of(prefix if tag else before[: best.start() if best else None])
        row = _row(entry)
        if best:
            phase = COMBINE if best[1] == "combine" else "-".join(filter(None, best.groups()))
            yield Event("best", number, source, row, phase)
        elif not any(row[3:]) or row.num_sms == 0:
            yield Event("unreadable", number)
        else:
            yield Event("default" if entry["nvl_chunk"] == "default" else "trial", number, source, row)
    if "[tuning]" in line[end:]:
        yield Event("unreadable", number)


def _row(entry: re.Match[str]) -> Row:
    sms, nvl_chunk, rdma_chunk, transmit_us, rdma_gbps, nvl_gbps, time_us, time_ms = entry.groups()
    return Row(
        int(sms),
        int(nvl_chunk) if nvl_chunk and nvl_chunk != "default" else None,
        int(rdma_chunk) if rdma_chunk else None,
        float(transmit_us or time_us or 0) or float(time_ms or 0) * 1e3 or None,
        float(rdma_gbps or 0) or None,
        float(nvl_gbps or 0) or None,
    )


def plain(line: str) -> str:
    """Strip a lower-case line of colours, Markdown and HTML."""
    return _MARKUP.sub("", normalize("NFKC", line))


@lru_cache(maxsize=1024)
def source_of(prefix: str) -> str:
    """Return what is left of a line's prefix without its clock and punctuation."""
    return " ".join(re.findall(r"\w+", _CLOCK.sub(" ", prefix)))
