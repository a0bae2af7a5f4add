"""Decides whether the rows in an output file are results of the computation that is to go on."""

import sys
from collections.abc import Callable
from typing import NoReturn

from fnllm.cli import rows
from fnllm.cli.results import Results, Stored
from fnllm.cli.results_v1 import FormatOneChecker
from fnllm.engine import identity
from fnllm.engine.chat_template import DATE
from fnllm.engine.engine import Engine
from fnllm.engine.identity import Identity
from fnllm.errors import InputError
from fnllm.fields import show

_OF_AN_ADAPTER = "adapter", "chat_template", DATE  # These may differ from row to row.


def request_digest(request: rows.Request, own: Identity) -> str:
    """Of all that was asked, and of the identity but for its platform."""
    parts = {name: x for name, x in own.items() if name not in identity.PLATFORM}
    return rows.digest([parts, request.prompt, *request.template_inputs], request.params)


def date_of(results: Results) -> str | None:
    """The date that the chat template has been given so far."""
    return next((x[DATE] for x in results.identities.values() if x.get(DATE)), None)


class Checker:
    def __init__(
        self,
        results: Results,
        engine: Engine,
        identity_of: Callable[[rows.Request], Identity],
        format_one: FormatOneChecker,
    ) -> None:
        self._results, self._engine = results, engine
        self._identity_of, self._format_one = identity_of, format_one

    def check_file(self) -> None:
        """Rows that the input does not have count too, or one file could mix two models."""
        ours, platform = self._engine.identity(), set()
        for theirs in self._results.identities.values():
            differing = _differing(ours, theirs)
            platform |= set(differing) & set(identity.PLATFORM)
            own = _OF_AN_ADAPTER if theirs.get("adapter") else ()
            allowed = *identity.PLATFORM, "max_model_len", *own
            if changed := [x for x in differing if x not in allowed]:
                self._refuse("results", _describe(changed, ours, theirs))
        if platform:
            names = ", ".join(sorted(platform))
            print(f"fnllm: earlier rows differ in {names}, so may round otherwise", file=sys.stderr)

    def check(self, request: rows.Request) -> None:
        for stored in self._results.stored.get(request.id, {}).values():
            if change := self._change(request, stored):
                self._refuse(f"a result for id {show(request.id)}", change)

    def _change(self, request: rows.Request, stored: Stored) -> str | None:
        engine, theirs = self._engine, stored.identity
        if theirs is None:
            change, was_cut = self._format_one.check(engine, request, stored)
        else:
            try:
                ours = self._identity_of(request)
            except InputError:  # Its adapter is gone, so nothing more can be computed with it.
                ours = theirs
            parts = [x for x in _differing(ours, theirs) if x in _OF_AN_ADAPTER]
            change = _describe(parts, ours, theirs) if parts else None
            if request_digest(request, theirs) != stored.request_digest:
                change = "another prompt, or other sampling fields"
            was_cut = (
                "max_model_len" in theirs and request.params.max_tokens != stored.output_length
            )
        length = stored.output_length + (1 if engine.is_encoder_decoder else stored.prompt_length)
        would_differ = length != engine.max_model_len if was_cut else length > engine.max_model_len
        if would_differ and not change:
            then = f"was {length}" if was_cut else f"was at least {length}"
            return f"another max_model_len ({then}, and is {engine.max_model_len})"
        return change

    def _refuse(self, what: str, change: str) -> NoReturn:
        remedy = "go back to that, name a new file, or delete it"
        raise InputError(f"--output {self._results.path} has {what} from {change}; {remedy}")


def _differing(ours: Identity, theirs: Identity) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _describe(names: list[str], ours: Identity, theirs: Identity) -> str:
    parts = (f"{x} (was {show(theirs.get(x))}, and is {show(ours.get(x))})" for x in names)
    return f"another computation, which differs in {', '.join(parts)}"
