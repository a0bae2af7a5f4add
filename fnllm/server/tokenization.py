"""`/tokenize` and `/detokenize`, in vLLM's forms."""

from fnllm.errors import InputError
from fnllm.fields import boolean
from fnllm.sampling import request
from fnllm.server import conversations
from fnllm.server.request_body import RequestBody, a
from fnllm.server.serialization import Json
from fnllm.server.served_models import ServedModels

CHARACTERS_PER_TOKEN = 16  # Of the context. Tokenising takes hundreds of bytes for each.


def tokenize(served: ServedModels, body: RequestBody) -> Json:
    """Plain text may be longer than the context, so that a client can find where to cut it."""
    model = served.model_of(body)
    if "messages" in body:
        ids = conversations.render(served, model, body, body.take("tools", a(list))).token_ids
        body.close(add_special_tokens=False, return_token_strs=False)
    else:
        text, special = body.need("prompt", a(str)), body.take("add_special_tokens", boolean, True)
        body.close(return_token_strs=False)
        if len(text) > (most := CHARACTERS_PER_TOKEN * served.max_model_len):
            raise InputError(f"prompt has {len(text)} characters; the limit is {most}")
        ids = served.tokenizer.encode(text, add_special_tokens=special, verbose=False)
    return {"count": len(ids), "max_model_len": served.max_model_len, "tokens": ids}


def detokenize(served: ServedModels, body: RequestBody) -> Json:
    served.model_of(body)
    given = body.need("tokens", a(list))
    body.close()
    ids = given and request.token_ids("tokens", given, served.vocab_size, len(given))
    return {"prompt": served.decoder.decode(ids, skip_special_tokens=False)}
