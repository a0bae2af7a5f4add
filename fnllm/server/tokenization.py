"""`/tokenize` and `/detokenize`, in vLLM's forms."""

from fnllm.errors import InputError
from fnllm.fields import JsonObject
from fnllm.sampling import request
from fnllm.server import conversations, protocol
from fnllm.server.served_models import ServedModels

CHARACTERS_PER_TOKEN = 16  # Of the context. Tokenising takes hundreds of bytes for each.


def tokenize(served: ServedModels, fields: JsonObject) -> JsonObject:
    """Plain text may be longer than the context, so that a client can find where to cut it."""
    if fields.get("messages") is not None:
        chat = protocol.TokenizeChatRequest.read(fields)
        ids = conversations.render(served, served.model(chat.model), chat).token_ids
    else:
        body = protocol.TokenizeCompletionRequest.read(fields)
        served.model(body.model)
        if len(body.prompt) > (most := CHARACTERS_PER_TOKEN * served.max_model_len):
            raise InputError(f"prompt has {len(body.prompt)} characters; the limit is {most}")
        ids = served.tokenizer.encode(
            body.prompt, add_special_tokens=body.add_special_tokens, verbose=False
        )
    return {"count": len(ids), "max_model_len": served.max_model_len, "tokens": ids}


def detokenize(served: ServedModels, fields: JsonObject) -> JsonObject:
    body = protocol.DetokenizeRequest.read(fields)
    served.model(body.model)
    ids = body.tokens and request.token_ids(
        "tokens", body.tokens, served.vocab_size, len(body.tokens)
    )
    return {"prompt": served.decoder.decode(ids, skip_special_tokens=False)}
