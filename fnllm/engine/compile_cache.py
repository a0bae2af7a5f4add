"""JAX's persistent cache of compiled programs."""

import os
from pathlib import Path

import jax


def enable() -> None:
    """Gives JAX's persistent cache a folder, unless the user has."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "fnllm"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
