"""Checks rows of format 1, which have no `identity`, as far as what they hold allows.

Their `request_digest` covers the request, some options, two configs and samples of the weights.
Every detail here is part of that format.
"""

import functools
import hashlib
import json
from pathlib import Path

from fnllm import identity
from fnllm.cli.batch import rows
from fnllm.cli.batch.results import StoredChoice
from fnllm.config.options import EngineOptions
from fnllm.engine.engine import Engine
from fnllm.errors import InputError
from fnllm.inputs import lora_registry
from fnllm.models.checkpoint import hub, loader


class FormatOneChecker:
    def __init__(self, model: str, options: EngineOptions) -> None:
        self._model, self._options = model, options
        self._sample = functools.cache(_sample)

    def change(self, engine: Engine, request: rows.RowRequest, stored: StoredChoice) -> str | None:
        """What differs from the computation that gave the stored row, if anything."""
        asked = [self._engine_part, request.prompt, *request.template_inputs]
        if adapter := request.keywords.get("adapter"):
            asked.append(self._sample(lora_registry.find(adapter)))
        if rows.digest(asked, request.params) != stored.request_digest:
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
        return [_sample(hub.find(self._model)), dtype, *switches, *fp8]

    @functools.cached_property
    def _default_max_tokens(self) -> int | None:
        path = hub.find(self._model) / "generation_config.json"
        is_read = self._options.generation_config == "auto" and path.exists()
        return hub.read_json(path).get("max_new_tokens") if is_read else None


def _has_other_tokens(engine: Engine, request: rows.RowRequest, stored: StoredChoice) -> bool:
    """Whether the prompt now has other tokens, for a reason that is not the format's own.

    These rows do not record the template's date, and a special token's name in their messages
    became that token. So a prompt with a date or with such a name cannot be compared.
    """
    try:
        rendered = request.render(engine)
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
