"""A kernel as a handler of XLA's foreign function interface.

The offsets are those of version 0.3 in jaxlib's `xla/ffi/api/c_api.h`. A handler reports that
version, and XLA refuses it if it is no longer compatible.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence

import jax
import numpy as np
from llvmlite import ir

from fnllm_kernels.native import compiler, thread_pool
from fnllm_kernels.native.builder import I64, POINTER, VOID, builder, function
from fnllm_kernels.native.control import when
from fnllm_kernels.native.refs import CACHE_LINE, Ref
from fnllm_kernels.native.target import Target
from fnllm_kernels.native.values import Value

VERSION = 0, 3
# In words of 8 bytes.
FRAME_EXTENSION, FRAME_ARGUMENTS, FRAME_RESULTS = 1, 9, 14
BUFFER_DATA, BUFFER_DIMENSIONS = 3, 5
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION = 1, 3, 3
METADATA_TYPE = 1

BufferType = tuple[np.dtype, tuple[int | None, ...]]  # A size of None is read as the kernel runs.

_REGISTERING = threading.Lock()


def handler_module(
    target: Target,
    body: Callable[[list[Ref], list[Ref]], None],
    arguments: Sequence[BufferType],
    results: Sequence[BufferType],
) -> ir.Module:
    """A module whose `handler` runs the tasks of `body` on the thread pool."""
    module, signature = ir.Module(), thread_pool.KERNEL
    with function(module, target, "kernel", signature.return_type, *signature.args) as args:
        args[2].add_attribute("noalias")
        frame = _words(args[0])
        body(_buffers(frame[FRAME_ARGUMENTS], arguments), _buffers(frame[FRAME_RESULTS], results))
        builder().ret(I64(0))
        kernel, scratch_bytes = builder().function, max(builder().scratch_bytes, CACHE_LINE)
    kernel.linkage = "internal"
    with function(module, target, "handler", POINTER, POINTER) as [pointer]:
        b, extension = builder(), _words(pointer)[FRAME_EXTENSION]
        with when(extension != 0):
            _report_version_if_asked(_words(extension))
        b.call_named("run_tasks", VOID, kernel, pointer, I64(scratch_bytes))
        b.ret(POINTER(None))
    return module


def register(objects: dict[str, bytes], registered: dict[str, bytes]) -> None:
    """Links those that are not yet `registered`, and adds them to it."""
    with _REGISTERING:
        for name in objects.keys() - registered.keys():
            [address] = compiler.link(
                name, objects[name], ["handler"], run_tasks=thread_pool.start()
            )
            handler = ctypes.cast(address, ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            registered[name] = objects[name]


def _report_version_if_asked(extension: Ref) -> None:
    with when(extension.at(EXTENSION_TYPE).view(np.int32)[()] == METADATA_TYPE):
        version = _words(extension[EXTENSION_METADATA]).at(METADATA_VERSION).view(np.int32, 3)
        version[0], version[1], version[2] = *VERSION, 0  # The last is the handler's traits.
        builder().ret(POINTER(None))


def _buffers(address: Value, types: Sequence[BufferType]) -> list[Ref]:
    refs = []
    for i, (dtype, shape) in enumerate(types):
        buffer = _words(_words(address)[i])
        dimensions = _words(buffer[BUFFER_DIMENSIONS])
        sizes = (dimensions[axis] if x is None else x for axis, x in enumerate(shape))
        refs.append(_words(buffer[BUFFER_DATA]).view(dtype, *sizes))
    return refs


def _words(address: Value | ir.Value) -> Ref:
    pointer = builder().inttoptr(address.llvm, POINTER) if isinstance(address, Value) else address
    return Ref.dense(pointer, np.int64, 0)
