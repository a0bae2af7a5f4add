"""What a checkpoint computes from its hidden states: tokens, labels or an embedding."""

import dataclasses
import json
import re
from pathlib import Path

from fnllm.errors import InputError, error_context
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model, Pooling
from fnllm.validation import JsonObject, integer, one_of, show

MOST_LABELS = 2**16
OF_CLASSIFIERS = "id2label", "label2id", "num_labels", "problem_type"
_PROBLEMS = "regression", "single_label_classification", "multi_label_classification"

# transformers' class names.
_GENERATING = re.compile("CausalLM|ConditionalGeneration|LMHead")
_CLASSIFIER = re.compile("ForSequenceClassification$")
_BARE = re.compile("(?!.*(For[A-Z]|Heads))(.*)Model$")
_BIDIRECTIONAL = re.compile("Bidirectional|Bi(Model|For)|Encoder")
# sentence-transformers' modes, and the switches with which its earlier releases saved them.
_POOLINGS = {"lasttoken": "last", "mean": "mean", "cls": "first"}
_SWITCHES = {"cls_token": "cls", "mean_tokens": "mean"}


def with_heads(model: Model, config: JsonObject, folder: Path) -> Model:
    """The model with the heads that its config's `architectures` and its modules.json state."""
    classes = architectures(config)
    if (config.get("text_config") or config).get("is_causal") is False:
        raise InputError("bidirectional attention is not supported, and is_causal is false")
    if not classes or any(map(_GENERATING.search, classes)):
        return model if model.encoder else dataclasses.replace(model, pooling=_pooling(folder))
    if model.encoder or not (is_classifier(config) or is_bare(config)):
        kinds = "language models" + ", sequence classifiers and embedding models" * (
            not model.encoder
        )
        raise InputError(
            f"architectures names {classes[0]!r}, but of this family fnllm runs only {kinds}; "
            "if these are a language model's weights, name its class there"
        )
    if any(map(_BIDIRECTIONAL.search, classes)):
        raise InputError(f"bidirectional attention is not supported, as in {classes[0]!r}")
    model = dataclasses.replace(model, generates=False, tied_head=True)
    if not is_classifier(config):
        return dataclasses.replace(model, pooling=_pooling(folder))
    padding = (config.get("text_config") or config).get("pad_token_id")
    return dataclasses.replace(
        model,
        labels=_labels(config),
        pad_token_id=padding if padding in range(model.vocab_size) else None,
        problem_type=one_of(None, *_PROBLEMS)("problem_type", config.get("problem_type")),
    )


def architectures(config: JsonObject) -> list[str]:
    classes = config.get("architectures") or []
    return list(map(str, classes if isinstance(classes, list) else [classes]))


def is_classifier(config: JsonObject) -> bool:
    return any(map(_CLASSIFIER.search, architectures(config)))


def is_bare(config: JsonObject) -> bool:
    """Whether the class has no head, so that its tensors' names have no prefix."""
    return any(_BARE.match(x) and not _GENERATING.search(x) for x in architectures(config))


def _labels(config: JsonObject) -> tuple[str, ...]:
    """transformers saves no names if they are its default two."""
    if not (names := config.get("id2label")):
        count = integer(1, MOST_LABELS)("num_labels", config.get("num_labels", 2))
        return tuple(f"LABEL_{i}" for i in range(count))
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        raise InputError(f"id2label must name the labels from 0 on, not {show(names)}")
    return tuple(str(names[str(i)]) for i in range(len(names)))


def _pooling(folder: Path) -> Pooling | None:
    """That of sentence-transformers' files, if there are any."""
    if not (folder / hub.MODULES).exists():
        return None
    with error_context(f"cannot read {hub.MODULES}"):
        modules = json.loads((folder / hub.MODULES).read_bytes())
        kinds, paths = [x["type"].rpartition(".")[2] for x in modules], [x["path"] for x in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise InputError(
            f"{hub.MODULES} lists the modules {', '.join(kinds)}, but only a Transformer, a "
            "Pooling and then a Normalize are supported"
        )
    if paths[:2] != ["", hub.POOLING.partition("/")[0]]:
        raise InputError(f"{hub.MODULES} must put the pooling in {hub.POOLING}, beside the model")
    fields = hub.read_json(folder / hub.POOLING)
    if fields.get("include_prompt") is False:
        raise InputError(f"include_prompt is false in {hub.POOLING}, which is not supported")
    on = [x.partition("pooling_mode_")[2] for x, value in fields.items() if value is True]
    stated = fields.get("pooling_mode") or [_SWITCHES.get(x, x) for x in on if x] or "mean"
    mode = " and ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in _POOLINGS:
        known = ", ".join(_POOLINGS)
        raise InputError(f"the pooling {mode!r} of {hub.POOLING} is not supported, only {known}")
    return Pooling(_POOLINGS[mode], normalize="Normalize" in kinds)  # type: ignore[arg-type]
