"""The hooks and the logits processor that the tests share, and so compile once."""

import jax.numpy as jnp
import numpy as np

from fnllm.models.hooks import Hook
from tests import checkpoints

RNG = np.random.default_rng(0)
VECTOR, PROBE = (RNG.standard_normal(x, np.float32) for x in (64, (64, 3)))
BANNED = RNG.random((4, checkpoints.VOCAB)) < 0.5
BANNED[:, 5:7] = False  # Those of `TWO_TOKENS`.
LAYERS = [0, -1]


def steer(state, position, strength):
    """With a sum over the state, whose order XLA would choose by the batch's shape."""
    return state + strength * (VECTOR - 0.01 * (state @ VECTOR) * VECTOR) / (1 + position % 3)


HOOKS = {
    "steer": Hook(0, edit=steer),
    "probe": Hook(1, read=lambda state, position, scale: scale * (state @ PROBE), input=[1, 2, 3]),
}
OFF = dict.fromkeys(HOOKS)


def processor(logits, tokens, position, index):
    logits = logits.at[tokens[position - 1]].add(-0.5)
    return jnp.where(jnp.asarray(BANNED)[index], -jnp.inf, logits)


def readings(out):
    return {key: x.tobytes() for key, x in (out.hidden_states | out.hook_outputs).items()}


def bits(out):
    return out.token_ids, out.logprobs, readings(out)
