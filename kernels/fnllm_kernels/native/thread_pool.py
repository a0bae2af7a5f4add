"""The threads that share a kernel's tasks with the thread that calls it.

A decode step has hundreds of kernels, each shorter than the time that XLA's pool takes to wake a
thread. So these threads spin for a while before they sleep. The caller never waits for a thread
that has not begun: it can do all the tasks itself, and does so when another caller has the pool.
"""

import contextlib
import ctypes
import enum
import functools
from collections.abc import Callable, Iterator

import numpy as np
from llvmlite import ir

from fnllm_kernels.native import compiler, target
from fnllm_kernels.native.builder import I32, I64, POINTER, VOID, builder, function
from fnllm_kernels.native.control import Variable, loop, when, while_loop
from fnllm_kernels.native.refs import CACHE_LINE, Ref
from fnllm_kernels.native.values import Index, Value, full

# A kernel takes XLA's call frame, a task and scratch memory. For task -1 it counts its tasks.
KERNEL = ir.FunctionType(I64, [POINTER, I64, POINTER])
SPINS_PER_YIELD = 128
SPINS_BEFORE_SLEEP = 512 * SPINS_PER_YIELD  # About 2 ms, which outlasts the gap between two steps.


class Field(enum.IntEnum):
    """The pool's state, a cache line each. The next task of each thread's share follows."""

    THREADS = 0  # With the caller.
    IS_TAKEN = 1
    JOB = 2  # The kernel, its frame, its scratch bytes and its number of tasks.
    EPOCH = 3  # It counts up, and is odd while threads may join the job.
    WORKING = 4
    MUTEX = 5
    WAKE_UP = 6  # A condition variable.
    NEXT_TASK = 7


@functools.cache
def start() -> int:
    """Returns the address of `run_tasks(kernel, frame, scratch_bytes)`."""
    threads, own = target.thread_count(), target.current()
    code = compiler.compile_ir(str(_module(own)), own)
    run_tasks, worker, address = compiler.link("thread_pool", code, ["run_tasks", "worker", "pool"])
    pool = np.ctypeslib.as_array((ctypes.c_int64 * 8 * Field.NEXT_TASK).from_address(address))
    pool[Field.THREADS, 0], libc = threads, ctypes.CDLL(None)
    libc.pthread_mutex_init(pool[Field.MUTEX].ctypes, None)
    libc.pthread_cond_init(pool[Field.WAKE_UP].ctypes, None)
    for index in range(1, threads):
        handle, args = ctypes.c_void_p(), map(ctypes.c_void_p, (None, worker, index))
        if error := libc.pthread_create(ctypes.byref(handle), *args):
            raise OSError(error, f"cannot start {threads} threads; set FNLLM_CPU_THREADS")
    return run_tasks


def _module(own: target.Target) -> ir.Module:
    module, lines = ir.Module(), Field.NEXT_TASK + target.MOST_THREADS
    state = ir.GlobalVariable(module, ir.ArrayType(I64, 8 * lines), "pool")
    state.initializer, state.align, state.type = state.value_type(None), CACHE_LINE, POINTER
    pool = Ref.dense(state, np.int64, lines, 8)
    with function(module, own, "run_tasks", VOID, I64, I64, I64) as args:
        _run_tasks(pool, *(Value(x, np.int64) for x in args))
        builder().ret_void()
    with function(module, own, "worker", VOID, I64) as [index]:
        _worker(pool, Value(index, np.int64))
        builder().ret_void()
    return module


def _run_tasks(pool: Ref, kernel: Value, frame: Value, scratch_bytes: Value) -> None:
    tasks, threads = _call(kernel, frame, -1, POINTER(None)), pool[Field.THREADS, 0]
    has_pool = Variable(False)
    with when((tasks > 1) & (threads > 1)):
        has_pool.value = _atomic("xchg", pool.at(Field.IS_TAKEN), 1) == 0
    with when(~has_pool.value), _prepared(scratch_bytes) as scratch:
        for task in loop(tasks):
            _call(kernel, frame, task, scratch)
    with when(has_pool.value):
        for i, x in enumerate((kernel, frame, scratch_bytes, tasks)):
            pool[Field.JOB, i] = x
        for thread in loop(threads):
            pool[Field.NEXT_TASK + thread, 0] = tasks * thread // threads
        _atomic("add", pool.at(Field.EPOCH), 1)
        builder().call_named("pthread_cond_broadcast", I32, pool.at(Field.WAKE_UP).pointer)
        _work(pool, 0)
        _atomic("add", pool.at(Field.EPOCH), 1)
        _spin(lambda _: _read(pool.at(Field.WORKING)) > 0)
        _atomic("xchg", pool.at(Field.IS_TAKEN), 0)


def _worker(pool: Ref, thread: Value) -> None:
    joined, epoch = Variable(0), Variable(0)

    def has_no_job() -> Value:
        epoch.value = _read(pool.at(Field.EPOCH))
        return (epoch.value == joined.value) | (epoch.value % 2 == 0)

    with while_loop(lambda: full(1, True)):
        _spin(lambda spins: has_no_job() & (spins < SPINS_BEFORE_SLEEP))
        is_idle = has_no_job()
        with when(is_idle):  # A job that begins just now is done without this thread.
            b, mutex = builder(), pool.at(Field.MUTEX).pointer
            b.call_named("pthread_mutex_lock", I32, mutex)
            b.call_named("pthread_cond_wait", I32, pool.at(Field.WAKE_UP).pointer, mutex)
            b.call_named("pthread_mutex_unlock", I32, mutex)
        with when(~is_idle):
            joined.value = epoch.value
            _atomic("add", pool.at(Field.WORKING), 1)
            with when(_read(pool.at(Field.EPOCH)) == joined.value):  # Else the caller has left.
                _work(pool, thread)
            _atomic("sub", pool.at(Field.WORKING), 1)


def _work(pool: Ref, thread: Index) -> None:
    """A thread does its own share, whose memory is contiguous, and then helps with the others."""
    kernel, frame, scratch_bytes, tasks = (pool[Field.JOB, i] for i in range(4))
    threads, task = pool[Field.THREADS, 0], Variable(0)
    with _prepared(scratch_bytes) as scratch:
        for offset in loop(threads):
            share = (thread + offset) % threads
            counter, end = pool.at(Field.NEXT_TASK + share), tasks * (share + 1) // threads
            task.value = _read(counter)
            with when(task.value < end):
                task.value = _atomic("add", counter, 1)
            with while_loop(lambda: task.value < end):  # noqa: B023
                _call(kernel, frame, task.value, scratch)
                task.value = _atomic("add", counter, 1)


@contextlib.contextmanager
def _prepared(scratch_bytes: Value) -> Iterator[ir.Value]:
    """Yields scratch memory, with IEEE 754's default mode in force.

    XLA's threads flush subnormal numbers to zero, which x86 and Arm do in different ways.
    """
    b = builder()
    scratch = b.call_named("aligned_alloc", POINTER, I64(CACHE_LINE), scratch_bytes.llvm)
    if b.target.is_arm:
        saved, default = b.call_named("llvm.aarch64.get.fpcr", I64), I64(0)
        set_mode = functools.partial(b.call_named, "llvm.aarch64.set.fpcr", VOID)
    else:
        saved, default = b.stack_slot(I32), b.stack_slot(I32)
        b.store(I32(0x1F80), default)
        b.call_named("llvm.x86.sse.stmxcsr", VOID, saved)
        set_mode = functools.partial(b.call_named, "llvm.x86.sse.ldmxcsr", VOID)
    set_mode(default)
    yield scratch
    set_mode(saved)
    b.call_named("free", VOID, scratch)


def _spin(condition: Callable[[Value], Value]) -> None:
    """Waits while `condition(spins)` holds. Now and then other threads get the core."""
    b, spins = builder(), Variable(0)
    with while_loop(lambda: condition(spins.value)):
        spins.value += 1
        if b.target.is_arm:
            b.call_named("llvm.aarch64.isb", VOID, I32(15))
        else:
            b.call_named("llvm.x86.sse2.pause", VOID)
        with when(spins.value % SPINS_PER_YIELD == 0):
            b.call_named("sched_yield", I32)


def _call(kernel: Value, frame: Value, task: Index, scratch: ir.Value) -> Value:
    b = builder()
    callee = b.inttoptr(kernel.llvm, KERNEL.as_pointer())
    args = b.inttoptr(frame.llvm, POINTER), full(1, task).llvm, scratch
    return Value(b.call(callee, args), np.int64)


def _atomic(operation: str, word: Ref, operand: int) -> Value:
    """Returns the word as it was before."""
    return Value(builder().atomic_rmw(operation, word.pointer, I64(operand), "seq_cst"), np.int64)


def _read(word: Ref) -> Value:
    return Value(builder().load_atomic(word.pointer, "seq_cst", 8, typ=I64), np.int64)
