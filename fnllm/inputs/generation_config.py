"""A checkpoint's `generation_config.json`: its EOS ids, and its defaults for sampling."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnllm.errors import InputError, error_context
from fnllm.inputs.chat_template import HfTokenizer
from fnllm.models.checkpoint import hub, loader
from fnllm.sampling import request_checks
from fnllm.sampling.params import NEUTRAL, SamplingParams
from fnllm.validation import JsonObject, show

_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
# Settings that change what transformers generates, and that fnllm does not have. Each is off when
# it is null or empty, or has the value here.
_UNSUPPORTED = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"], 0),
    **dict.fromkeys(["top_h", "forced_bos_token_id", "forced_eos_token_id", "max_time"]),
    **dict.fromkeys(["begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers"]),
}


def read(
    folder: Path, tokenizer: HfTokenizer, vocab_size: int, *, sampling: bool
) -> tuple[JsonObject, tuple[int, ...]]:
    """The default `SamplingParams` fields, if `sampling`, and the EOS ids."""
    config, path = hub.read_json(folder / "config.json"), folder / "generation_config.json"
    stated = hub.read_json(path) if path.exists() else {}
    sources = stated, config, config.get("text_config") or {}
    eos: Any = next((x["eos_token_id"] for x in sources if x.get("eos_token_id") is not None), [])
    eos = eos if isinstance(eos, list) else [eos]
    eos_id = getattr(tokenizer, "eos_token_id", None)
    eos = [*eos, eos_id] if eos_id in range(vocab_size) and eos_id not in eos else eos
    eos = request_checks.eos_ids("the checkpoint's eos_token_id", eos, vocab_size)
    if not sampling:
        return {}, eos
    if not path.exists():
        # transformers then reads config.json, where old versions wrote their own sampling defaults.
        path, fields = folder / "config.json", loader.text_fields(config)[1]
        stated = {k: x for k, x in fields.items() if k not in ("do_sample", *NEUTRAL)}
    with error_context(str(path)):
        return _defaults(stated, eos, vocab_size), eos


def _defaults(stated: Mapping[str, Any], eos: tuple[int, ...], vocab_size: int) -> JsonObject:
    for name, off in _UNSUPPORTED.items():
        if stated.get(name) not in (None, [], {}, off):
            remedy = "set generation_config to none to run without the checkpoint's defaults"
            raise InputError(f"{name} {show(stated[name])} is not supported; {remedy}")
    fields: JsonObject = {name: stated.get(name) for name in NEUTRAL}
    fields |= {ours: stated.get(theirs) for theirs, ours in _RENAMED.items()}
    if stated.get("do_sample") is False:
        fields["temperature"] = 0.0
    # As in transformers, EOS alone is no bad word.
    words = [x for x in stated.get("bad_words_ids") or () if x not in [[y] for y in eos]]
    fields["bad_words_ids"] = words + [[x] for x in stated.get("suppress_tokens") or ()] or None
    params = SamplingParams(**fields)
    request_checks.check_ids(params, vocab_size)
    return {name: getattr(params, name) for name, x in fields.items() if x is not None}
