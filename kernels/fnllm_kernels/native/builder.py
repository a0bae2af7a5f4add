"""The LLVM function that is being emitted, which the rest of the vocabulary appends to."""

import contextlib
import contextvars
from collections.abc import Iterator

from llvmlite import ir

from fnllm_kernels.native.target import Target

POINTER, VOID = ir.PointerType(), ir.VoidType()
BYTE, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Builder(ir.IRBuilder):
    def __init__(self, function: ir.Function, target: Target) -> None:
        super().__init__(function.append_basic_block())
        self.target = target
        self.scratch_bytes = 0  # That the function has asked for so far.

    def call_named(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        """Calls an LLVM intrinsic, or a function of this module or of the C library."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [x.type for x in args]), name)
        return self.call(self.module.globals[name], args)

    def stack_slot(self, type: ir.Type) -> ir.Value:
        """In the entry block, from where LLVM moves it into a register."""
        block = self.block
        self.position_at_start(self.function.entry_basic_block)
        slot = self.alloca(type)
        self.position_at_end(block)
        return slot


_current = contextvars.ContextVar[Builder]("builder")


def builder() -> Builder:
    return _current.get()


@contextlib.contextmanager
def function(
    module: ir.Module, target: Target, name: str, result: ir.Type, *parameters: ir.Type
) -> Iterator[tuple[ir.Argument, ...]]:
    """Defines a function whose body is what the block emits."""
    defined = ir.Function(module, ir.FunctionType(result, parameters), name)
    defined.attributes.add("nounwind")
    token = _current.set(Builder(defined, target))
    try:
        yield defined.args
    finally:
        _current.reset(token)
