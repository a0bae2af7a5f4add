"""How sentence-transformers prepares a text for a checkpoint that it has saved."""

from pathlib import Path

from fnllm.errors import error_context
from fnllm.models.checkpoint import hub
from fnllm.validation import JsonObject

# Listed with the template's keywords, these only pad and truncate.
_PADDING_KEYWORDS = "padding", "truncation", "max_length", "return_tensors", "restore_suffix"


def read_template_kwargs(folder: Path) -> JsonObject | None:
    """The chat template's keywords if a text is embedded as a user's message, or else None."""
    path = folder / hub.SENTENCE_CONFIG
    config = hub.read_json(path) if path.exists() else {}
    with error_context(f"cannot read {path}"):
        if "message" not in (config.get("modality_config") or {}):
            return None
        keywords = (config.get("processing_kwargs") or {}).get("chat_template") or {}
        return {name: x for name, x in keywords.items() if name not in _PADDING_KEYWORDS}
