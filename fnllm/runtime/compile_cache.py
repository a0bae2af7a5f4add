"""Programs on disk, in the folder of JAX's persistent cache.

JAX finds a program by its lowered text, so it must still trace and lower. fnllm's own programs are
also stored under their `program_key`, which needs neither.
"""

import contextlib
import importlib
import os
import pickle
import sys
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
from jax._src import compilation_cache  # JAX has no public way to replace its cache's storage.
from jax._src.lib import xla_client
from jax._src.lru_cache import LRUCache
from jax.experimental import serialize_executable
from jaxtyping import PyTree

from fnllm import platforms
from fnllm.runtime import program_key

PROGRAM_BYTES = 2**27  # For those of about 50 engines. The oldest go first.

_thread = threading.local()  # Within `serializable`, its `entries` are those that JAX has used.


class CachedProgram(NamedTuple):
    executable: bytes
    object_code: dict[str, bytes]  # Of the native kernels that it calls.
    out_info: PyTree


def enable() -> None:
    """Gives JAX's persistent cache a folder, unless the user has, and `AtomicCache` as storage."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "fnllm"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if compilation_cache.LRUCache is not AtomicCache:
        vars(compilation_cache)["LRUCache"] = AtomicCache
        vars(serialize_executable)["_JaxPjrtPickler"] = _Pickler
        compilation_cache.reset_cache()  # JAX may have opened the folder already.


def keeps_programs() -> bool:
    settings = jax.config.values
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    is_ours = compilation_cache.LRUCache is AtomicCache
    return bool(is_on) and is_ours and platforms.current().cache_programs


@contextlib.contextmanager
def serializable() -> Iterator[None]:
    """Within it, one program is compiled, and can be serialised even if JAX's cache held it."""
    _thread.entries = []
    try:
        yield
    finally:
        del _thread.entries


def read(key: str) -> CachedProgram | None:
    """A damaged entry is a miss, and so is one that was traced with other definitions."""
    try:
        # With no limit it takes no lock, so the folder may be read-only.
        entry = zlib.decompress(LRUCache(_storage()[0], max_size=-1).get(key) or b"")
    except zlib.error:
        return None
    theirs, program = pickle.loads(entry)
    for name in theirs.keys() - sys.modules.keys():
        if name.startswith("fnllm_kernels"):  # Tracing would import it.
            importlib.import_module(name)
    is_same = all(theirs.get(name, x) == x for name, x in program_key.definitions().items())
    return program if is_same else None


def write(key: str, program: CachedProgram) -> None:
    folder, limit = _storage()
    entry = pickle.dumps((program_key.definitions(), program))
    AtomicCache(folder, max_size=limit).put(key, zlib.compress(entry, level=1))


def _storage() -> tuple[str, int]:
    """The programs' folder and its limit. Under a user's limit, they share it with JAX's."""
    folder, limit = (jax.config.values[f"jax_compilation_cache_{x}"] for x in ("dir", "max_size"))
    return (f"{folder}/programs", PROGRAM_BYTES) if limit == -1 else (folder, limit)


class _Pickler(serialize_executable._JaxPjrtPickler):
    """XLA leaves the code out of an executable that it has loaded, so JAX's entry stands in."""

    def persistent_id(self, obj: object) -> object:
        if isinstance(obj, xla_client.LoadedExecutable) and getattr(_thread, "entries", None):
            entry = compilation_cache.decompress_executable(_thread.entries[-1])
            return "exec", compilation_cache.extract_executable_and_time(entry)[0]
        return super().persistent_id(obj)


class AtomicCache(LRUCache):
    """JAX's own writes an entry in place, and never replaces one, even if it was cut short."""

    def get(self, key: str) -> bytes | None:
        """A damaged entry is a miss, after which JAX compiles the program and calls `put`."""
        value = super().get(key)
        # Each of the three compressors that JAX may use has an error of its own.
        with contextlib.suppress(Exception):
            if value:
                compilation_cache.decompress_executable(value)
                getattr(_thread, "entries", []).append(value)
                return value
        return None

    def put(self, key: str, value: bytes) -> None:
        getattr(_thread, "entries", []).append(value)
        if not self.eviction_enabled:
            self._replace(f"{key}-cache", value)
        elif len(value) <= self.max_size:
            with self.lock.acquire(timeout=self.lock_timeout_secs):
                self._make_room(len(value))
                # The time goes first, since JAX 0.10 cannot evict beside an entry that has none.
                self._replace(f"{key}-atime", time.time_ns().to_bytes(8, "little"))
                self._replace(f"{key}-cache", value)

    def _make_room(self, size: int) -> None:
        """JAX's eviction opens every entry, so it runs only in a full folder, and frees extra."""
        if "://" not in str(self.path):
            entries = (x for x in os.scandir(self.path) if x.name.endswith("-cache"))
            if size + sum(x.stat().st_size for x in entries) <= self.max_size:
                return
        self._evict_if_needed(additional_size=min(size + self.max_size // 8, self.max_size))

    def _replace(self, name: str, value: bytes) -> None:
        partial = self.path / f"{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(value)
            partial.replace(self.path / name)
        except BaseException:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise
