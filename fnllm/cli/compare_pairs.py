"""Finds each row's counterpart in the other run, and judges the two."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from fnllm.cli.batch.rows import RowId
from fnllm.cli.compare_files import SavedRow
from fnllm.cli.vocabulary import Vocabulary
from fnllm.tools.compare import comparison
from fnllm.tools.compare.comparison import Comparison, Thresholds
from fnllm.tools.compare.outputs import ComparedOutput

# What servers make up for each response: a prefix and noise, or a UUID.
_SERVER_ID = re.compile(r"(chatcmpl|cmpl)-.+|[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}")

Requests = dict[RowId, list[SavedRow]]


class Pair(NamedTuple):
    """All that each run has for one choice of one request. It should be one output each."""

    id: RowId
    choice: int
    a: list[ComparedOutput]
    b: list[ComparedOutput]


def in_order(a: list[SavedRow], b: list[SavedRow]) -> bool:
    """Whether ids cannot pair the runs: they share none, and one has none that a user chose."""

    def nameless(rows: list[SavedRow]) -> bool:
        return all(x.id is None or _SERVER_ID.fullmatch(str(x.id)) for x in rows)

    ours, theirs = ({x.id for x in rows} - {None} for rows in (a, b))
    return ours.isdisjoint(theirs) and (nameless(a) or nameless(b))


def pair(a: list[SavedRow], b: list[SavedRow]) -> list[Pair]:
    ours, theirs = _by_id(a), _by_id(b)
    if in_order(a, b):
        ours, theirs = dict(enumerate(ours.values())), dict(enumerate(theirs.values()))
    else:
        theirs = _respelled(theirs, ours)
    return [x for id in ours | theirs for x in _choices(id, ours.get(id, []), theirs.get(id, []))]


def _by_id(rows: list[SavedRow]) -> Requests:
    requests = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row.request):
        requests[f"(none, row {row.request})" if row.id is None else row.id].append(row)
    return requests


def _respelled(theirs: Requests, ours: Requests) -> Requests:
    """A `custom_id` must be text, so "7" answers to 7, unless a run uses both."""
    spellings = {str(id): id for id in ours}
    respelled = {spellings.get(str(id), id): rows for id, rows in theirs.items()}
    unambiguous = len(spellings) == len(ours) and len(respelled) == len(theirs)
    return respelled if unambiguous else theirs


def _choices(id: RowId, *runs: list[SavedRow]) -> Iterator[Pair]:
    for index in sorted({row.choice for rows in runs for row in rows}):
        # An error that stands for the whole request stands for each of its choices.
        a, b = (
            [row.output for row in rows if row.choice == index]
            or [row.output for row in rows if row.output.error is not None][:1]
            for rows in runs
        )
        yield Pair(id, index, a, b)


def align(pair: Pair, vocabulary: Vocabulary) -> Pair:
    """Smooths over the ways in which two engines report the same tokens."""
    if not len(pair.a) == len(pair.b) == 1:
        return pair
    a, b = vocabulary.in_common(*pair.a, *pair.b)
    return pair._replace(a=[_without_unlisted_stop(a, b)], b=[_without_unlisted_stop(b, a)])


def _without_unlisted_stop(output: ComparedOutput, other: ComparedOutput) -> ComparedOutput:
    """Some servers list no final EOS. If both stopped after the same text, the other's goes."""
    alike = output.stopped and other.stopped and output.text == other.text
    if not (alike and other.greedy is None and output.tokens[:-1] == other.tokens):
        return output
    columns = {x: getattr(output, x)[:-1] for x in ("tokens", "logprobs", "candidates")}
    return dataclasses.replace(output, **columns)


def judge(pair: Pair, thresholds: Thresholds) -> Comparison:
    for name, outputs in ("A", pair.a), ("B", pair.b):
        if not outputs:
            return Comparison(kind="missing", reason=f"{name} does not have it")
        if len(outputs) > 1:
            return Comparison(kind="duplicate", reason=f"{name} has it {len(outputs)} times")
    return comparison.judge(pair.a[0], pair.b[0], thresholds)
