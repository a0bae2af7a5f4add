"""What the CPU kernels are written in, and how they are compiled and called.

A kernel is a Python function that runs once, to emit LLVM IR. `values.py`, `control.py` and
`refs.py` are its vocabulary. Every operation there is rounded as IEEE 754 says and is never fused
or reordered, so a kernel has the same bits on any processor.
"""

import re

_OBJECTS: dict[str, bytes] = {}  # Of the registered FFI targets, by name.


def object_code(program_text: str) -> dict[str, bytes]:
    """The machine code of the kernels that a lowered program calls, to store beside it."""
    names = set(re.findall(r"custom_call @(\w+)", program_text))
    return {name: _OBJECTS[name] for name in sorted(names) if name in _OBJECTS}


def load(objects: dict[str, bytes]) -> None:
    """Registers kernels with XLA, as tracing a call to them does."""
    if objects.keys() - _OBJECTS.keys():
        from fnllm_kernels.native import ffi  # LLVM is slow to import.

        ffi.register(objects, _OBJECTS)
