"""Loops, branches and variables. Python runs the body of each once, to emit it."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from fnllm_kernels.native.builder import builder
from fnllm_kernels.native.values import Index, Operand, Value, ceil_div, full, maximum, minimum

_ROWS_PER_TASK = 8


class Variable:
    """A register whose `value` a loop or a branch can change. Its type is that of the first."""

    def __init__(self, first: Operand) -> None:
        self._first = first if isinstance(first, Value) else full(1, first)
        self._slot = builder().stack_slot(self._first.llvm.type)
        self.value = self._first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot, typ=self._first.llvm.type), self._first.dtype)

    @value.setter
    def value(self, new: Operand) -> None:
        builder().store(full(self._first.lanes, new, self._first.dtype).llvm, self._slot)


def when(condition: Value) -> contextlib.AbstractContextManager[object]:
    return builder().if_then(condition.llvm)


@contextlib.contextmanager
def while_loop(condition: Callable[[], Value]) -> Iterator[None]:
    b = builder()
    test, body, after = (b.append_basic_block() for _ in range(3))
    b.branch(test)
    b.position_at_end(test)
    b.cbranch(condition().llvm, body, after)
    b.position_at_end(body)
    yield
    b.branch(test)
    b.position_at_end(after)


def loop(start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Value]:
    """Like `range`, for a `for` statement that has no `break`."""
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(start, int) and isinstance(stop, int) and start >= stop:
        return
    index = Variable(full(1, start, np.int64))
    with while_loop(lambda: index.value < stop):
        yield index.value
        index.value += step


def parallel(*counts: Index) -> list[Value]:
    """Runs the rest of the kernel for each point of a grid, on any thread and in any order.

    Returns the point. A thread tends to take neighbours along the last axis.
    """
    task, total = Value(builder().function.args[1], np.int64), full(1, 1)
    for count in counts:
        total *= maximum(count, 0)
    with when(task < 0):  # The thread pool first asks how many tasks there are.
        builder().ret(total.llvm)
    point: list[Value] = []
    for count in reversed(counts[1:]):
        task, point = task // count, [task % count, *point]
    return [task, *point]


def parallel_rows(rows: Index) -> Iterator[Value]:
    """A loop whose trips are shared among the threads, a few at a time."""
    [task] = parallel(ceil_div(rows, _ROWS_PER_TASK))
    return loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, rows))
