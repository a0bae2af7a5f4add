"""A simulated worker's executables. A call costs time for each array, so most travel as one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, Int64

from fnllm.analysis.simulation import state, turns
from fnllm.analysis.simulation.costs import Costs
from fnllm.analysis.simulation.state import State, Static
from fnllm.arrays import zeros
from fnllm.cache import keys
from fnllm.engine.host_programs import ARRIVALS_AT_ONCE, QUICK_TO_RUN
from fnllm.engine.packing import Packed, pack
from fnllm.engine.program import ProgramFactory
from fnllm.engine.program_cache import ProgramCache
from fnllm.engine.request_table import blank_columns
from fnllm.scheduler import control as control_state
from fnllm.scheduler import queue_order, shadow
from fnllm.scheduler.control import Control
from fnllm.scheduler.events import Arrivals, Events, receive

LARGE = 4096  # An array with more elements is updated in place.
TOLD = "cancelled", "received", "failed"
# A turn is hundreds of tiny operations, which take longer to share out than to run in order.
IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class Mail(NamedTuple):
    """All that a call takes from outside, as views of one array."""

    span: Int64[Array, "3"]  # Its start and end, and whether to stop at a finish.
    given: Int64[Array, " costs+2"]  # The costs, the sparsity, and whether to jump.
    arrivals: Int64[Array, "5 n"]  # The row, number, length, limit and route of each. Then zeros.
    token: Int64[Array, " rows"]
    told: Int64[Array, "3 rows"]

    @classmethod
    def of(cls, words: Any) -> "Mail":
        ends = np.cumsum([3, len(Costs._fields) + 2, 5 * ARRIVALS_AT_ONCE]).tolist()
        span, given, new, rest = (
            words[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)
        )
        by_row = rest.reshape(1 + len(TOLD), -1)
        return cls(span, given, new.reshape(5, -1), by_row[0], by_row[1:])


def blank_mail(rows: int) -> np.ndarray:
    size = 5 + len(Costs._fields) + 5 * ARRIVALS_AT_ONCE + (1 + len(TOLD)) * rows
    return np.zeros(size, np.int64)


class Kept(NamedTuple):
    """A pytree in two parts, each with None where the other has a leaf."""

    small: Packed
    large: Any

    @classmethod
    def of(cls, tree: Any) -> "Kept":
        def part(small: bool) -> Any:
            def is_small(x: Array) -> bool:
                return x.size <= LARGE and x.dtype.itemsize >= 4

            return jax.tree.map(lambda x: x if is_small(x) == small else None, tree)

        return cls(pack(part(True)), part(False))

    def whole(self) -> tuple[Control, State]:
        parts = self.small.unpack(), self.large
        return jax.tree.map(lambda x, y: y if x is None else x, *parts, is_leaf=lambda x: x is None)


class Programs:
    """They are traced and called with x64 on."""

    def __init__(self, static: Static, quick: bool) -> None:
        config, other = static.config, static.shadow

        def init(gates: Any, tally: Any) -> Kept:
            with jax.enable_x64(False):  # A user's policy gets the state that an Engine gives it.
                control = control_state.init(config, gates)
            return Kept.of((control, state.init(static, tally)))

        def advance(kept: Kept, words: Array, tokens: Int32[Array, " n"]) -> tuple[Kept, Array]:
            (control, old), mail = kept.whole(), Mail.of(words)
            control = receive(config, control, _events(mail, tokens, bool(config.gates)))
            given = turns.Given(Costs(*mail.given[:-2]), mail.given[-2], mail.given[-1] > 0)
            token = mail.token.astype(jnp.int32)
            control, new, news = turns.advance(static, control, old, given, token, mail.span)
            times = jnp.stack([news.began, new.timeline.now, news.wake])
            return Kept.of((control, new)), jnp.concatenate([times, news.reason, *new.log[1:]])

        def order(kept: Kept, columns: Array) -> queue_order.Order:
            return queue_order.order(config.policy, kept.whole()[0], queue_order.Queued(*columns))

        options = QUICK_TO_RUN | IN_ORDER | {"xla_backend_optimization_level": int(not quick)}
        self.factory = program = ProgramFactory(jax.local_devices(backend="cpu")[0], options)
        with jax.enable_x64(False):
            tally = other and jax.eval_shape(lambda: shadow.init(other, shadow.When.ALWAYS, False))
        self.init = program(init, jax.tree.map(np.int32, config.gates), tally)
        mail = blank_mail(config.rows), np.zeros(config.max_model_len, np.int32)
        self.advance = program(advance, self.init.traced.out_info, *mail, donate=0)
        self.order = program(order, self.init.traced.out_info, blank_columns())


programs_for = ProgramCache(Programs)


def _events(mail: Mail, tokens: Int32[Array, " n"], is_worker: bool) -> Events:
    row, number, length, limit, route = mail.arrivals.astype(jnp.int32)
    none = zeros(ARRIVALS_AT_ONCE)
    new = Arrivals._make(none for _ in Arrivals._fields)._replace(
        total=jnp.count_nonzero(length).astype(jnp.int32),
        row=row,
        number=number,
        length=length,
        limit=limit,
        route=route,
        has_deadline=none > 0,
        constrained=none > 0,
        scope=jnp.tile(keys.scope("", ""), (ARRIVALS_AT_ONCE, 1)),
        tokens=tokens,
    )
    told: Any = dict(zip(TOLD, mail.told > 0, strict=True)) if is_worker else {}
    return Events(arrivals=new, **told)
