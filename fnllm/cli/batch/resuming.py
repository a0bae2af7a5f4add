"""Decides whether the rows in an output file are results of the computation that is to go on."""

import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from fnllm import identity
from fnllm.cli.batch import rows
from fnllm.cli.batch.forms import BatchRequest
from fnllm.cli.batch.results import ResultsFile, StoredChoice
from fnllm.config.options import EngineOptions
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.identity import Identity
from fnllm.inputs import lora_registry
from fnllm.inputs.chat_template import DATE
from fnllm.models.checkpoint import hub, loader
from fnllm.option_models import with_changes
from fnllm.validation import show

_OF_AN_ADAPTER = "adapter", "chat_template", DATE  # These may differ from row to row.
_TOKENIZING = "fnllm", "tokenizers", "transformers"  # An upgrade of these could change a prompt.


def date_of(results: ResultsFile) -> str | None:
    """The date that the chat template has been given so far."""
    return next((x[DATE] for x in results.identities.values() if x.get(DATE)), None)


class FormatOneChecker:
    """Checks rows of format 1, which have no `identity`, as far as what they hold allows.

    Their `request_digest` covers the request, some options, two configs and samples of the weights.
    Every detail here, and in `_sample`, is part of that format.
    """

    def __init__(self, model: str, options: EngineOptions) -> None:
        self._model, self._options = hub.at_revision(model, options.revision), options
        self._sample = functools.cache(_sample)

    def change(
        self, engine: Engine, request: rows.RowRequest, stored: StoredChoice, index: int
    ) -> str | None:
        """What differs from the computation that gave the stored row, if anything."""
        asked = [self._engine_part, request.prompt, *request.template_inputs]
        if adapter := request.keywords.get("adapter"):
            asked.append(self._sample(lora_registry.find(adapter)))
        digests = (
            rows.digest(asked, with_changes(request.params, n=n)) for n in _counts(request, index)
        )
        if stored.request_digest not in digests:
            return "another prompt, model or options"
        if _has_other_tokens(engine, request, stored):
            return "another tokenizer or chat_template"
        return None

    def was_cut(self, request: rows.RowRequest, stored: StoredChoice) -> bool:
        """Whether `max_model_len` ended the output."""
        most = request.params.max_tokens
        if most is None and self._default_max_tokens:
            most = max(self._default_max_tokens, request.params.min_tokens)
        return stored.ended_by_length and stored.output_length != most

    @functools.cached_property
    def _engine_part(self) -> list[object]:
        given = self._options
        dtype = loader.resolve_dtype(given.dtype).name
        switches = given.generation_config, given.load_format, given.skip_tokenizer_init
        fp8 = [x for x in ("quantization", "kv_cache_dtype") if getattr(given, x) == "fp8"]
        later = [x for x in [given.quantization] if x in ("int8", "int4")]  # No such row has them.
        return [_sample(hub.find(self._model)), dtype, *switches, *fp8, *later]

    @functools.cached_property
    def _default_max_tokens(self) -> int | None:
        path = hub.find(self._model) / "generation_config.json"
        is_read = self._options.generation_config == "auto" and path.exists()
        return hub.read_json(path).get("max_new_tokens") if is_read else None


class ResumeChecker:
    def __init__(
        self,
        results: ResultsFile,
        engine: Engine,
        identity_of: Callable[[BatchRequest], Identity],
        prompt_digest: Callable[[BatchRequest], str],
        format_one: FormatOneChecker,
    ) -> None:
        self._results, self._engine, self._prompt_digest = results, engine, prompt_digest
        self._identity_of, self._format_one = identity_of, format_one

    def check_file(self, requests: Iterable[BatchRequest] | None) -> None:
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

    def check(self, request: BatchRequest) -> bool:
        """Returns whether it has a result."""
        choices = self._results.stored.get(request.id, {})
        try:
            ours = self._identity_of(request) if choices else {}
        except InputError:  # Its adapter cannot be read, which fails the row.
            return True
        checked = set[object]()  # The choices of one run are alike, so its last stands for all.
        for index, stored in sorted(choices.items(), reverse=True):
            run = stored.request_digest, stored.prompt_digest, id(stored.identity)
            change = None if run in checked else self._change(request, stored, index, ours)
            checked.add(run)
            if change := change or self._limit_change(request, stored):
                self._refuse(f"a result for id {show(request.id)}", change)
        return bool(choices)

    def _change(
        self, request: BatchRequest, stored: StoredChoice, index: int, ours: Identity
    ) -> str | None:
        if stored.identity is None:
            assert isinstance(request, rows.RowRequest)
            return self._format_one.change(self._engine, request, stored, index)
        theirs, differing = stored.identity, _differing(ours, stored.identity)
        digests = (request.digest(theirs, n) for n in _counts(request, index))
        if stored.request_digest not in digests:
            return "another prompt, or other sampling fields"
        if parts := [x for x in differing if x in _OF_AN_ADAPTER]:
            return _describe(parts, ours, theirs)
        upgraded = [x for x in differing if x in _TOKENIZING]
        if upgraded and self._prompt_digest(request) != stored.prompt_digest:
            return _describe(upgraded, ours, theirs) + ", and so in the prompt's tokens"
        return None

    def _limit_change(self, request: BatchRequest, stored: StoredChoice) -> str | None:
        was_cut = False
        if stored.identity is None and isinstance(request, rows.RowRequest):
            was_cut = self._format_one.was_cut(request, stored)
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


def _counts(request: BatchRequest, index: int) -> list[int]:
    """What `n` may have been when a choice was made, since a resume may raise it."""
    return [request.results, *range(index + 1, request.results)]


def _differing(ours: Identity, theirs: Identity) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _describe(names: list[str], ours: Identity, theirs: Identity) -> str:
    parts = (f"{x} (was {show(theirs.get(x))}, and is {show(ours.get(x))})" for x in names)
    return f"another computation, which differs in {', '.join(parts)}"


def _has_other_tokens(engine: Engine, request: rows.RowRequest, stored: StoredChoice) -> bool:
    """Whether the prompt now has other tokens, for a reason that is not the format's own.

    These rows do not record the template's date, and a special token's name in their messages
    became that token. So a prompt with a date or with such a name cannot be compared.
    """
    try:
        rendered = request.render(engine, request.adapter)
    except InputError:  # Such as for a keyword that the template ignores.
        return False
    if rendered.chat_template_date or identity.digest(rendered.token_ids) == stored.prompt_digest:
        return False
    text = json.dumps([request.prompt, *request.template_inputs], ensure_ascii=False)
    return engine.tokenizer is None or not any(
        x in text for x in engine.tokenizer.get_added_vocab()
    )


def _sample(folder: Path) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for name in "config.json", "generation_config.json", hub.ADAPTER_CONFIG:
        content = hub.read_json(folder / name) if (folder / name).exists() else {}
        digest.update(json.dumps(content, sort_keys=True).encode())
    shards = [*hub.weight_files(folder), hub.ADAPTER_WEIGHTS]
    for path in filter(Path.exists, map(folder.joinpath, shards)):
        size = path.stat().st_size
        with path.open("rb") as file:
            for i in range(256):
                file.seek(i * size // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()
