"""Runs the native kernels on arrays that touch memory which may not be accessed.

An access out of bounds kills the process, and so does a write to an input.
"""

import ctypes
import functools
import mmap
from unittest import mock

import jax
import numpy as np

from fnllm_kernels import native
from fnllm_kernels.native import compiler, ffi

Word = ctypes.c_int64
Kernel = ctypes.CFUNCTYPE(Word, Word, Word, Word)


def guarded(x, at_end, writable):
    """A copy of `x` that begins right after a guard page, or ends right before one."""
    x = np.asarray(x)
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    start = mmap.PAGESIZE + at_end * (size - x.nbytes)
    own = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    own[...] = x

    def protect(start, length, access):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(length), access) == 0

    protect(0, len(memory), 0)
    protect(mmap.PAGESIZE, size, mmap.PROT_READ | writable * mmap.PROT_WRITE)
    return own


@ctypes.CFUNCTYPE(None, Word, Word, Word)
def _run_tasks(address, frame, scratch_bytes):
    """Backwards, and each on scratch memory of NaN: a task may rely on no other."""
    kernel = Kernel(address)
    scratch = guarded(np.zeros(scratch_bytes, np.uint8), at_end=True, writable=True)
    for task in reversed(range(kernel(frame, -1, 0))):
        scratch.fill(0xFF)
        kernel(frame, task, scratch.ctypes.data)


@functools.cache
def _handler(name):
    [code] = native.object_code(f"custom_call @{name}").values()
    run_tasks = ctypes.cast(_run_tasks, ctypes.c_void_p).value
    [address] = compiler.link(f"guarded_{name}", code, ["handler"], run_tasks=run_tasks)
    return ctypes.CFUNCTYPE(Word, ctypes.c_void_p)(address)


def _call(name, arguments, results):
    alive = []

    def record(fields):
        alive.append(words := np.zeros(max(fields, default=0) + 1, np.int64))
        words[list(fields)] = list(fields.values())
        return words.ctypes.data

    def buffer(x):
        shape = record(dict(enumerate(x.shape)))
        return record({ffi.BUFFER_DATA: x.ctypes.data, ffi.BUFFER_DIMENSIONS: shape})

    lists = (record(dict(enumerate(map(buffer, x)))) for x in (arguments, results))
    _handler(name)(record(dict(zip((ffi.FRAME_ARGUMENTS, ffi.FRAME_RESULTS), lists, strict=True))))


def _ffi_call(name, shapes, *, input_output_aliases, vmap_method):
    def call(*arguments):
        first = [np.full(x.size * x.dtype.itemsize, 0xFF, "u1").view(x.dtype) for x in shapes]
        first = [x.reshape(like.shape) for x, like in zip(first, shapes, strict=True)]
        for argument, result in input_output_aliases.items():
            first[result] = arguments[argument]
        for at_end in False, True:
            results = [guarded(x, at_end, writable=True) for x in first]
            _call(name, [guarded(x, at_end, writable=False) for x in arguments], results)
        return [x.copy() for x in results]

    return functools.partial(jax.pure_callback, call, shapes)


def run_guarded(fn, *args):
    """`jit(fn)(*args)`, in which each kernel runs twice: with a guard page before, and after."""
    with mock.patch.object(jax.ffi, "ffi_call", _ffi_call):
        return jax.block_until_ready(jax.jit(lambda *args: fn(*args))(*args))
