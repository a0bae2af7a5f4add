"""Decides whether the rows in an output file are results of the computation that is to go on."""

import json
import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

from fnllm import identity
from fnllm.cli.batch import rows
from fnllm.cli.batch.results import ResultsFile, StoredChoice
from fnllm.cli.batch.results_v1 import FormatOneChecker
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.fields import show
from fnllm.identity import Identity
from fnllm.inputs.chat_template import DATE

_OF_AN_ADAPTER = "adapter", "chat_template", DATE  # These may differ from row to row.
_TOKENIZING = "fnllm", "tokenizers", "transformers"  # An upgrade of these could change a prompt.


def request_digest(request: rows.RowRequest, computation: Identity) -> str:
    """Of all that was asked, and of the identity but for its platform."""
    parts = {name: x for name, x in computation.items() if name not in identity.PLATFORM}
    in_order = json.dumps([request.prompt, *request.template_inputs])  # A template keeps the order.
    return rows.digest([parts, in_order], request.params)


def date_of(results: ResultsFile) -> str | None:
    """The date that the chat template has been given so far."""
    return next((x[DATE] for x in results.identities.values() if x.get(DATE)), None)


class ResumeChecker:
    def __init__(
        self,
        results: ResultsFile,
        engine: Engine,
        identity_of: Callable[[rows.RowRequest], Identity],
        format_one: FormatOneChecker,
    ) -> None:
        self._results, self._engine = results, engine
        self._identity_of, self._format_one = identity_of, format_one

    def check_file(self, requests: Iterable[rows.RowRequest] | None) -> None:
        """Rows that the input lacks count too, or one file could mix two models.

        `requests` is None if the input can be read only once, and each must be `check`ed later.
        """
        ours = self._engine.identity() | {"max_model_len": self._engine.max_model_len}
        platform = set[str]()
        for theirs in self._results.identities.values():
            differing = _differing(ours, {"max_model_len": ours["max_model_len"]} | theirs)
            platform |= set(differing) & set(identity.PLATFORM)
            allowed = identity.PLATFORM + (_OF_AN_ADAPTER if theirs.get("adapter") else ())
            if changed := [x for x in differing if x not in allowed]:
                self._refuse("results", _describe(changed, ours, theirs))
        if requests is not None and self._results.stored:
            checked = sum(map(self.check, requests))
            if not (checked or self._results.identities):
                self._refuse("results", "fnllm 0.1 for other ids, so their model is not known")
        if platform:
            names = ", ".join(sorted(platform))
            print(f"fnllm: earlier rows differ in {names}, so may round otherwise", file=sys.stderr)

    def check(self, request: rows.RowRequest) -> bool:
        """Returns whether it has a result."""
        choices = self._results.stored.get(request.id, {}).values()
        try:
            ours = self._identity_of(request) if choices else {}
        except InputError:  # Its adapter cannot be read, which fails the row.
            return True
        for stored in choices:
            if change := self._change(request, stored, ours):
                self._refuse(f"a result for id {show(request.id)}", change)
        return bool(choices)

    def _change(self, request: rows.RowRequest, stored: StoredChoice, ours: Identity) -> str | None:
        if stored.identity is None:
            change = self._format_one.change(self._engine, request, stored)
            return change or self._limit_change(stored, self._format_one.was_cut(request, stored))
        theirs, differing = stored.identity, _differing(ours, stored.identity)
        if request_digest(request, theirs) != stored.request_digest:
            return "another prompt, or other sampling fields"
        if parts := [x for x in differing if x in _OF_AN_ADAPTER]:
            return _describe(parts, ours, theirs)
        if upgraded := [x for x in differing if x in _TOKENIZING]:
            prompt = request.render(self._engine).token_ids
            if identity.digest(prompt) != stored.prompt_digest:
                return _describe(upgraded, ours, theirs) + ", and so in the prompt's tokens"
        return self._limit_change(stored, was_cut=False)

    def _limit_change(self, stored: StoredChoice, was_cut: bool) -> str | None:
        engine = self._engine
        length = identity.sequence_length(
            stored.prompt_length, stored.output_length, engine.is_encoder_decoder
        )
        if length > engine.max_model_len or (was_cut and length < engine.max_model_len):
            then = f"was {length}" if was_cut else f"was at least {length}"
            return f"another max_model_len ({then}, and is {engine.max_model_len})"
        return None

    def _refuse(self, what: str, change: str) -> NoReturn:
        remedy = "go back to that, name a new file, or delete it"
        raise InputError(f"--output {self._results.path} has {what} from {change}; {remedy}")


def _differing(ours: Identity, theirs: Identity) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _describe(names: list[str], ours: Identity, theirs: Identity) -> str:
    parts = (f"{x} (was {show(theirs.get(x))}, and is {show(ours.get(x))})" for x in names)
    return f"another computation, which differs in {', '.join(parts)}"
