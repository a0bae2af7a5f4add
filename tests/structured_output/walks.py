"""Random outputs that a grammar's masks allow, with no model."""

import numpy as np

from fnllm.structured_output.token_masker import TokenMasker


def walk(grammar, rng, weights, most=3000):
    """Token ids up to an EOS, each drawn from its mask in proportion to its weight."""
    masker, ids = TokenMasker(grammar, ()), []
    while not ids or ids[-1] not in grammar.eos_ids:
        allowed = np.unpackbits(*masker.masks([]), bitorder="little", count=len(weights))
        assert allowed.any(), (masker.failure, ids)
        assert len(ids) < most, ids
        ends = np.cumsum(allowed * weights)
        ids.append(int(np.searchsorted(ends, rng.random() * ends[-1], side="right")))
        masker.advance(len(ids), ids[-1:])
    return ids


def hasty(tokenizer, size, closers='"}],'):
    """Weights that favour what ends a value, so that outputs stay short."""
    weights = np.ones(size)
    texts = tokenizer.batch_decode([[i] for i in range(size)])
    weights[[i for i, x in enumerate(texts) if x and x in closers]] = 12
    weights[[i for i, x in enumerate(texts) if x.isspace()]] = 0.3
    weights[[x for x in tokenizer.added_tokens_decoder if x < size]] = 30
    return weights
