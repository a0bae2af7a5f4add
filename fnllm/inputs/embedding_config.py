"""How sentence-transformers prepares a text for a checkpoint that it has saved."""

from pathlib import Path

from fnllm.errors import error_context
from fnllm.models.checkpoint import hub
from fnllm.validation import JsonObject

FILE = "sentence_bert_config.json"
# Listed with the template's keywords, these only pad and truncate.
_OF_SIZES = "padding", "truncation", "max_length", "return_tensors", "restore_suffix"


def read_template_kwargs(folder: Path) -> JsonObject | None:
    """The chat template's keywords if a text is embedded as a user's message, or else None."""
    config = hub.read_json(folder / FILE) if (folder / FILE).exists() else {}
    with error_context(f"cannot read {folder / FILE}"):
        if "message" not in (config.get("modality_config") or {}):
            return None
        keywords = (config.get("processing_kwargs") or {}).get("chat_template") or {}
        return {name: x for name, x in keywords.items() if name not in _OF_SIZES}
