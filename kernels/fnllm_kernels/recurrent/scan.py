"""The second kernel: a warpgroup takes one tile of a run's state through all the run's inputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels import gpu_target, intrinsics, lanes, mosaic
from fnllm_kernels.attention.grid import workers
from fnllm_kernels.dispatch import Backend
from fnllm_kernels.mosaic import Ref
from fnllm_kernels.recurrent import state_tile as tiles
from fnllm_kernels.recurrent.prefetch import STAGES, Prefetcher, bytes_per_input, prefetch_buffers
from fnllm_kernels.recurrent.spec import Recurrence
from fnllm_kernels.recurrent.state_tile import VALUES, Tile
from fnllm_kernels.recurrent.work_items import Run, Tasks, Work

AHEAD = 256  # Each task asks the L2 cache for the tile of the task this much later.
LONGEST_CHUNK = 24
BARRIER_BYTES = 1024  # Of shared memory, with the padding that aligns the rings.


class Geometry(NamedTuple):
    """How the work is spread over the GPU. It never changes a result."""

    blocks: int
    warpgroups: int
    chunk: int
    unroll: int


def choose_geometry(spec: Recurrence, tokens: int, runs: int) -> Geometry:
    if tokens <= runs:  # Probably decodes, whose traffic many light blocks keep up best.
        return Geometry(tokens * _tiles(spec), warpgroups=1, chunk=8, unroll=1)
    # The GPU may put two light blocks of one prompt on a multiprocessor, so each gets one heavy
    # block. Only the next tokens can then hide a token's waits, hence the unrolling.
    gpu, unroll = gpu_target.current(), 8
    trips = (gpu.shared_memory - BARRIER_BYTES) // (unroll * bytes_per_input(spec))  # That fit.
    warpgroups = min(3 if spec.key_dim <= 128 else 2, trips)  # Larger tiles need more registers.
    chunk = min(trips // warpgroups * unroll, LONGEST_CHUNK)
    return Geometry(gpu.multiprocessors, warpgroups, chunk, unroll)


def scan(
    spec: Recurrence,
    prepared: Float32[Array, "rows columns"],
    skips: Float[Array, " heads"] | None,
    sheets: Ref,
    place: Int32[Array, "1"],
    work: Work,
    *,
    tokens: int,
    geometry: Geometry,
    backend: Backend,
) -> Float[Array, "tokens heads*value_dim"]:
    def body(
        prepared: Ref, skips: Ref, place: Ref, runs: Ref, long_runs: Ref, out: Ref, *buffers: Any
    ) -> None:
        mosaic.await_inputs(backend)
        tasks, layer = Tasks(runs, _tiles(spec)), place[0]

        def find(task: Array) -> tuple[Run, Array, list[Ref]]:
            tile, *fields = tasks.look_up(task)
            run = Run(*fields)
            return run, tile, tiles.places(sheets, run.sheet + layer, tile, spec.key_dim)

        def visit(task: Array, total: Array) -> None:
            run, tile, places = find(task)
            later = find(jnp.minimum(task + AHEAD, total - 1))[2]

            @pl.when(task + AHEAD < total)
            def _() -> None:
                for strip in later:
                    intrinsics.prefetch(strip, backend)

            prefetcher = Prefetcher(spec, prepared, run, tile, geometry.unroll, *buffers)
            skip = None if skips is None else skips[prefetcher.head].astype(jnp.float32)
            _run_through_inputs(prefetcher, places, skip, out, geometry.unroll, backend)

        tasks.share_out(visit, long_runs[0])

    return mosaic.launch(
        body,
        name="recurrence_scan",
        backend=backend,
        out_type=jax.ShapeDtypeStruct((tokens, spec.heads * spec.value_dim), sheets.dtype),
        grid=workers(geometry.blocks, backend),
        warpgroups=geometry.warpgroups,
        scratch=prefetch_buffers(spec, geometry.warpgroups, geometry.chunk),
        reduction_scratch_bytes=0,
        unsafe_no_auto_barriers=True,  # Lanes share only the prefetcher, which has its own.
    )(prepared, skips, place, work.runs, work.long_runs)


def _run_through_inputs(
    prefetcher: Prefetcher,
    places: list[Ref],
    skip: Array | None,
    out: Ref,
    unroll: int,
    backend: Backend,
) -> None:
    run, (kept, chunks) = prefetcher.run, prefetcher.counts()

    def take_chunk(chunk: Array, tile: Tile) -> Tile:
        start, size = prefetcher.span(chunk)

        def advance(i: Array, tile: Tile) -> tuple[Tile, Array]:
            return tiles.advance(
                prefetcher.spec.rule, tile, prefetcher.token(chunk, i), skip, backend
            )

        def emit(i: Array, y: Array) -> None:
            token = run.token + start + i - run.replay
            lanes.store(out.at[token, pl.ds(prefetcher.tile * VALUES, VALUES)], y)

        def take_several(trip: Array, tile: Tile) -> Tile:
            outputs = []
            for i in range(unroll):
                tile, y = advance(trip * unroll + i, tile)
                outputs.append(y)
            for i, y in enumerate(outputs):  # Last, because no load moves past a store.
                emit(trip * unroll + i, y)
            return tile

        def take_one(i: Array, tile: Tile) -> Tile:
            tile, y = advance(i, tile)
            pl.when(start + i >= run.replay)(lambda: emit(i, y))
            return tile

        prefetcher.wait(chunk)
        done: Array | int = 0
        if unroll > 1:
            trips = jnp.where(start >= run.replay, lax.div(size, unroll), 0)
            tile, done = lax.fori_loop(0, trips, take_several, tile), trips * unroll
        tile = lax.fori_loop(done, size, take_one, tile)
        prefetcher.fetch(chunk + STAGES)
        pl.when(chunk == kept - 1)(lambda: tiles.store(places, tile, backend))
        return tile

    pl.loop(0, jnp.minimum(chunks, STAGES))(prefetcher.fetch)
    lax.fori_loop(0, chunks, take_chunk, tiles.load(places, run.fresh != 0, backend))


def _tiles(spec: Recurrence) -> int:
    return spec.heads * spec.value_dim // VALUES
