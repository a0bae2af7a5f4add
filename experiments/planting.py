"""Greedy runs through the pure step, with another request's KV planted in chosen rows.

The state is a value, so every faulty run can start from the prefix cache of one clean run, and
leave nothing behind in it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32, Shaped

import fnllm
from fnllm import step

PAGE = 16
SLOTS = 8  # So few that a run of few rows pays for little padding.

Arena = Shaped[Array, "sheets 2 heads page head_dim"]
Pages = Shaped[Array, "pages layers 2 heads page head_dim"]


class Runner:
    def __init__(self, name: str, dtype: str, rows: int, longest: int, max_tokens: int) -> None:
        model, self._weights = fnllm.load(name, dtype)
        self.layers = len(model.layers)
        self._config = step.configure(
            model,
            self._weights,
            pages=rows * -(-longest // PAGE),
            page_size=PAGE,
            max_model_len=longest,
            max_num_seqs=SLOTS,
            rows=rows,
            enable_prefix_caching=True,
        )
        self._params = fnllm.SamplingParams(
            max_tokens=max_tokens, temperature=0, seed=0, logprobs=3, ignore_eos=True
        )
        self._step = jax.jit(functools.partial(step.step, self._config), donate_argnums=1)
        self._arrive = functools.partial(
            step.arrive, self._config, params=self._params, eos_token_ids=[]
        )
        # Events are padded to one shape, since each new shape would compile the whole step again.
        self._no_events = jax.tree.map(jnp.zeros_like, self._arrive([[0] * (longest - 1)] * rows))
        self._state, self._spare = step.init(self._config), step.init(self._config)
        self._prompts: Sequence[list[int]] = []
        self._kv: dict[int, Pages] = {}

    def clean(self, prompts: Sequence[list[int]]) -> list[fnllm.Completion]:
        """Runs the prompts, and keeps their KV for `faulty`."""

        def keep(row: int, arena: Arena, sheets: Int32[Array, "pages layers"]) -> Arena:
            self._kv[row] = arena[sheets]
            return arena

        self._prompts = prompts
        self._state, outs = self._run(self._state, range(len(prompts)), keep)
        return list(outs.values())

    def faulty(
        self, donors: Mapping[int, int], layers: Sequence[int]
    ) -> dict[int, fnllm.Completion]:
        """Reruns some rows of the last clean run. After its first token, each gets its donor's KV
        in `layers`, at the positions that both prompts have."""

        def plant(row: int, arena: Arena, sheets: Int32[Array, "pages layers"]) -> Arena:
            length = min(len(self._prompts[row]), len(self._prompts[donors[row]]))
            hit = np.isin(np.arange(self.layers), layers)
            return _overwrite(arena, sheets, self._kv[donors[row]], hit, length)

        self._spare, outs = self._run(_copy(self._state, self._spare), list(donors), plant)
        return outs

    def _run(
        self, state: Any, rows: Sequence[int], at_first_token: Callable[..., Arena]
    ) -> tuple[Any, dict[int, fnllm.Completion]]:
        outs = {row: self._begin(row) for row in rows}
        events = self._arrive([self._prompts[row] for row in rows], rows=rows)
        events = jax.tree.map(_pad_like, events, self._no_events)
        while any(len(out.token_ids) < self._params.max_tokens for out in outs.values()):
            state, new = self._step(self._weights, state, events)
            events, new = self._no_events, jax.device_get(new)
            if (new.finish == 3).any():
                raise FloatingPointError("the model's logits were not finite")
            for row in np.flatnonzero(new.token >= 0).tolist():
                if not outs[row].token_ids:
                    device = state.device
                    sheets = device.tables[0][row, :, None] + np.arange(self.layers)
                    arena = at_first_token(row, device.arena, sheets)
                    state = state._replace(device=device._replace(arena=arena))
                _append(outs[row], new, row)
        return state, outs

    def _begin(self, row: int) -> fnllm.Completion:
        return fnllm.Completion(
            prompt_token_ids=self._prompts[row],
            token_ids=[],
            text="",
            logprobs=[],
            top_logprobs=[],
            finish_reason="length",
            stop_reason=None,
            cached_tokens=0,
            seed=0,
            params=self._params,
            request_id=row,
            prompt_index=row,
            index=0,
        )


@functools.partial(jax.jit, donate_argnums=1, keep_unused=True)
def _copy(state: Any, spare: Any) -> Any:
    """Into the memory of `spare`, as touching a new arena takes longer than a short run."""
    return jax.tree.map(jnp.copy, state)


def _pad_like(x: Any, like: Array) -> Array:
    padded = np.zeros(like.shape, like.dtype)
    padded[tuple(map(slice, np.shape(x)))] = x
    return jnp.asarray(padded)


def _append(out: fnllm.Completion, new: step.Output, row: int) -> None:
    top = zip(new.top_ids[row].tolist(), new.top_logprobs[row].tolist(), strict=True)
    out.token_ids.append(int(new.token[row]))
    out.logprobs.append(float(new.logprob[row]))
    out.top_logprobs.append(dict(list(top)[: out.params.logprobs]))


@functools.partial(jax.jit, donate_argnums=0)
def _overwrite(
    arena: Arena,
    sheets: Int32[Array, "pages layers"],
    foreign: Pages,
    layers: Bool[Array, " layers"],
    length: int,
) -> Arena:
    inside = jnp.arange(len(sheets) * PAGE).reshape(-1, PAGE) < length
    hit = layers[:, None, None, None, None] & inside[:, None, None, None, :, None]
    # The table's entries past the prompt may be stale, and name another row's pages.
    own = jnp.where(inside[:, :1], sheets, len(arena))
    return arena.at[own].set(jnp.where(hit, foreign, arena[sheets]), mode="drop")
