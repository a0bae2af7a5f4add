"""`/v1/embeddings`. The tests of pooling in the Engine have those of `/classify`."""

import openai
import pytest

from tests.engines import PAGE, prompt
from tests.server.servers import HI, NAME


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_openais_client_gets_the_librarys_bits(client, library, encoding):
    texts = ["abc", "A longer text", *map(str, range(40))]
    reply = client.openai.embeddings.create(model=NAME, input=texts, dimensions=24, **encoding)
    assert [x.index for x in reply.data] == list(range(len(texts)))
    assert [x.embedding for x in reply.data] == library.embed(texts, dimensions=24).tolist()
    assert reply.usage.prompt_tokens == sum(len(library.tokenize(x)) for x in texts)


def test_token_ids_and_messages(client, library):
    ids = prompt(PAGE + 5, 71)
    for body, given in ({"input": ids}, [ids]), ({"messages": HI}, HI):
        [item] = client.http.post("/v1/embeddings", json=body).json()["data"]
        assert [item["embedding"]] == library.embed(given).tolist()
    usage = client.http.post("/v1/embeddings", json={"input": [ids]}).json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": PAGE}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": []}, "is empty"),
        ({"input": ["a", [300]]}, r"input\[1\]: .* 300"),
        ({"input": HI}, "in the field messages"),
        ({"input": "a", "dimensions": 65}, "dimensions must be"),
        ({"input": "a", "extra_body": {"encoding_format": "bytes"}}, "encoding_format"),
        ({"input": "a", "extra_body": {"stream": True}}, "not supported"),
    ],
)
def test_refusals(client, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.openai.embeddings.create(model=NAME, **body)
