"""Threefry-2x32 with 20 rounds. Kernels cannot call JAX's, which on a CPU is also a slow loop."""

from typing import Any

Bits = Any  # Of uint32: an array, or a value in a native kernel.

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def threefry(key: list[Bits], x: Bits, y: Bits) -> tuple[Bits, Bits]:
    keys = [*key, key[0] ^ key[1] ^ _KEY_PARITY]
    x, y = x + keys[0], y + keys[1]
    for i in range(1, 6):
        for bits in _ROTATIONS[(i - 1) % 2]:
            x += y
            y = x ^ ((y << bits) | (y >> (32 - bits)))
        x, y = x + keys[i % 3], y + (keys[(i + 1) % 3] + i)
    return x, y
