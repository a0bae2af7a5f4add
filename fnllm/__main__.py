"""A process that runs one command."""

import gc
import sys

from fnllm.cli import main


def hide_torch() -> None:
    """transformers would spend seconds importing it, for models that fnllm never asks for."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def run() -> int:
    hide_torch()
    gc.set_threshold(100_000, 20, 100)  # Imports and tracing make many objects, and little garbage.
    return main()


if __name__ == "__main__":
    sys.exit(run())
