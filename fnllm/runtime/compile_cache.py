"""JAX's persistent cache of compiled programs."""

import contextlib
import os
import time
import uuid
from pathlib import Path

import jax
from jax._src import compilation_cache  # JAX has no public way to replace its cache's storage.
from jax._src.lru_cache import LRUCache


def enable() -> None:
    """Gives JAX's persistent cache a folder, unless the user has, and `AtomicCache` as storage."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "fnllm"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if compilation_cache.LRUCache is not AtomicCache:
        vars(compilation_cache)["LRUCache"] = AtomicCache
        compilation_cache.reset_cache()  # JAX may have opened the folder already.


class AtomicCache(LRUCache):
    """JAX's own writes an entry in place, and never replaces one, even if it was cut short."""

    def get(self, key: str) -> bytes | None:
        """A damaged entry is a miss, after which JAX compiles the program and calls `put`."""
        value = super().get(key)
        # Each of the three compressors that JAX may use has an error of its own.
        with contextlib.suppress(Exception):
            if value:
                compilation_cache.decompress_executable(value)
                return value
        return None

    def put(self, key: str, value: bytes) -> None:
        if not self.eviction_enabled:
            self._replace(f"{key}-cache", value)
        elif len(value) <= self.max_size:
            with self.lock.acquire(timeout=self.lock_timeout_secs):
                self._evict_if_needed(additional_size=len(value))
                # The time goes first, since JAX 0.10 cannot evict beside an entry that has none.
                self._replace(f"{key}-atime", time.time_ns().to_bytes(8, "little"))
                self._replace(f"{key}-cache", value)

    def _replace(self, name: str, value: bytes) -> None:
        partial = self.path / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(value)
            partial.replace(self.path / name)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
