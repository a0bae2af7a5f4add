"""Finds the model that an Engine is given, and puts its weights on the devices."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from fnllm import identity
from fnllm.config import static
from fnllm.config.options import EngineOptions
from fnllm.device.state import DeviceConfig
from fnllm.errors import InputError
from fnllm.memory import planner, probe
from fnllm.memory.memory_plan import readable
from fnllm.models import mesh as meshes
from fnllm.models import weight_formats
from fnllm.models.checkpoint import file_stats, hub, loader, quantization_config
from fnllm.models.mtp import MtpHead
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.models.weights import dummy_weights, in_floats, matrix_dtype, nbytes, weight_shapes
from fnllm.runtime import weight_update
from fnllm_kernels import Backend

Part = Callable[[Model], Model]  # Gives a pipeline stage's slice of a model.


class ModelSource(NamedTuple):
    name: hub.ModelName
    model: Model
    weights: Weights | None  # The user's, to take in place of the checkpoint's.
    weight_version: int = 0
    pipeline: tuple[Mesh, ...] = ()  # Each stage's devices, if there are several stages.

    @property
    def mesh(self) -> Mesh | None:
        """All the devices, if there are several."""
        return meshes.union(self.pipeline) if self.pipeline else self.model.mesh

    @property
    def local_stages(self) -> dict[int, Mesh]:
        """Those that have a device in this process, by rank."""
        return {rank: x for rank, x in enumerate(self.pipeline) if x.local_devices}


class LoadedModel(NamedTuple):
    """The models are those of the files, which can overrule a config."""

    model: Model
    draft: Model | None
    weights: Weights  # In a pipeline, only their types.
    slices: Mapping[int, tuple[Model, Weights]] = {}  # Of a pipeline's local stages, by rank.


def find(
    model: hub.ModelName | Model,
    options: EngineOptions,
    weights: Weights | None = None,
    mesh: Mesh | None = None,
) -> ModelSource:
    pipeline = _choose_pipeline(model, mesh, options)
    if pipeline:  # The whole model stands on the first local stage, to be sized and checked.
        mesh = next(x if x.size > 1 else None for x in pipeline if x.local_devices)
    else:
        mesh = _choose_mesh(model, mesh, options)
    devices = meshes.union(pipeline) if pipeline else mesh
    if devices and devices.is_multi_process and options.transfers_kv:
        raise InputError("a mesh of several processes cannot be a prefill worker, or use any")
    name: hub.ModelName
    if isinstance(model, Model):
        if weights is None:
            raise InputError("a model from fnllm.load needs its weights too: give weights=")
        if options.revision:
            raise InputError("revision has no effect with a loaded model; give it to fnllm.load")
        name, spec = loader.origin(model).name, in_floats(model.unsharded)
    else:
        name = hub.at_revision(model, options.revision)
        spec = loader.read_model(hub.find(name), options.quantization if weights is None else None)
    if weights is None:
        return ModelSource(name, spec.on_mesh(mesh), None, pipeline=pipeline)
    if options.load_format == "dummy":
        raise InputError("give weights or load_format dummy, but not both")
    if options.children:
        raise InputError("the prefill_workers that an Engine starts cannot take weights in memory")
    if not isinstance(model, Model) and isinstance(weights, Mapping):
        spec = loader.with_head(spec, "head" in weights)
    spec = spec.on_mesh(mesh)
    return ModelSource(name, spec, weight_update.checked(spec, weights), pipeline=pipeline)


def unchanged(model: hub.ModelName | Model) -> contextlib.AbstractContextManager[None]:
    """Raises if a folder is saved over during a start, which reads its files one after another."""
    if isinstance(model, str | os.PathLike) and Path(model).expanduser().is_dir():
        return file_stats.unchanged(hub.find(model))
    return contextlib.nullcontext()


def load(source: ModelSource, options: EngineOptions) -> LoadedModel:
    """Once a plan from the configs has shown that the models can fit."""
    model, dtype = source.model, loader.resolve_dtype(options.dtype)
    backend = static.choose_backend(options.kernels, dtype, model)
    format = weight_formats.named(options.quantization)
    widen = static.widens(backend, dtype)
    if not widen and source.weights is None:
        model = loader.unwidened(model, source.name)
    elif not widen and source.weights:
        model = model.with_matrix_dtype(matrix_dtype(model, source.weights))
    devices = local_devices(source)
    sharers = max(collections.Counter(devices).values())
    machine = probe.read(which=devices[0]).among(len(devices), sharers)
    loaded = planner.after_loading(model, options, machine, len(devices))
    planner.plan(model, options, [loaded], backend=backend)
    if backend is Backend.PALLAS:
        planner.check_kernels(model, options, machine)

    def read(
        name: hub.ModelName, model: Model, mtp: bool = False, part: Part | None = None
    ) -> tuple[Model, Weights]:
        if options.load_format == "dummy":
            model = model if widen else loader.unwidened(model, name)
            model = part(model) if part else model
            return model, dummy_weights(model, dtype, format)
        return loader.read(name, dtype, model.mesh, options.quantization, widen, mtp, part)

    def read_target(part: Part | None = None) -> tuple[Model, Weights]:
        if source.weights is None:
            return read(source.name, model, part=part)
        held = part(model) if part else model
        empty = weight_update.allocate(held, dtype, format)
        return held, weight_update.overwrite(held, empty, held.own(source.weights))

    if source.pipeline:
        parts = {x: functools.partial(_slice, source.pipeline, x) for x in source.local_stages}
        slices = {rank: read_target(x) for rank, x in parts.items()}
        whole = slices[min(slices)][0].whole.on_mesh(model.mesh)
        return LoadedModel(whole, None, weight_shapes(whole, dtype, format), slices)
    draft = planner.read_draft_model(model, options)
    model, weights = read_target()
    if draft:
        name = options.draft_model or source.name
        draft, draft_weights = read(name, draft.on_mesh(model.mesh), options.uses_mtp)
        if isinstance(draft, MtpHead) and source.weights is not None:
            draft_weights = weight_update.copy_lm_head(draft, draft_weights, model, source.weights)
        weights = weights | {"draft": draft_weights}
    return LoadedModel(model, draft, weights)


def local_devices(source: ModelSource) -> list[meshes.Device]:
    """This process's. A device is listed once for each pipeline stage that it holds."""
    if source.pipeline:
        return [x for stage in source.pipeline for x in stage.local_devices]
    return source.model.local_devices


def _slice(pipeline: tuple[Mesh, ...], rank: int, model: Model) -> Model:
    return model.slices(len(pipeline))[rank].on_devices(pipeline[rank])


def read_update(name: hub.ModelName, config: DeviceConfig) -> Weights:
    """Weights for an engine that is running. Its KV cache has left no room on the device."""
    ours = config.model.unsharded
    theirs = loader.read_model(hub.find(name))
    _require_same_layers(
        name, ours, dataclasses.replace(theirs, tied_head=ours.tied_head, generates=ours.generates)
    )
    keeps = ours.stored_formats and quantization_config.read(
        hub.read_json(hub.find(name) / hub.CONFIG)
    )
    quantization, like = (weight_formats.AS_STORED, ours) if keeps else (None, in_floats(ours))
    need, free = nbytes(weight_shapes(like, config.dtype)), probe.read().host_available
    if isinstance(free, int) and need > free:
        raise InputError(f"{name} needs {readable(need)}, but the host has {readable(free)} free")
    with jax.set_mesh(None), jax.default_device(jax.local_devices(backend="cpu")[0]):
        theirs, weights = loader.read(
            name, config.dtype, None, quantization, widen=not ours.matrix_dtype
        )
    _require_same_layers(name, ours, theirs)  # Only the tensors tell whether the head is tied.
    if keeps and theirs.stored_formats != ours.stored_formats:
        raise InputError(
            f"{name} is not quantised as the Engine's checkpoint is; "
            f"start the Engine with quantization={weight_formats.WIDENED}"
        )
    weights = jax.device_get(weights)
    for path, weight in jax.tree.leaves_with_path(weights):
        if not np.isfinite(weight).all():
            raise InputError(f"in {name}, weights{jax.tree_util.keystr(path)} is not finite")
    return weights


def _require_same_layers(name: hub.ModelName, ours: Model, theirs: Model) -> None:
    for field in dataclasses.fields(Model):
        is_structure = field.name not in ("origin", "matrix_dtype", "stored_formats")
        if is_structure and getattr(ours, field.name) != getattr(theirs, field.name):
            raise InputError(f"{name} is not the engine's model: they differ in {field.name}")


def files_digest(name: hub.ModelName, model: Model, with_weights: bool) -> str:
    """For the processes of a mesh to compare. Each loads only its share, so this reads it all."""
    folder = hub.find(name)

    def digest(file_name: str) -> str:
        with (folder / file_name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        contents = list(pool.map(digest, hub.weight_files(folder) if with_weights else []))
    return identity.digest([identity.of_settings(folder, model), contents])


def _choose_mesh(model: object, mesh: Mesh | None, options: EngineOptions) -> Mesh | None:
    """The user's, or that of a model from `load`, or else as many devices as are asked for."""
    model_mesh = model.mesh if isinstance(model, Model) else None
    size = options.given().get("tensor_parallel_size")
    mesh = model_mesh if mesh is None else meshes.check("mesh", mesh)
    if model_mesh and model_mesh != mesh:
        raise InputError("mesh differs from the one that the model was loaded with")
    if mesh and size not in (None, mesh.size):
        raise InputError(f"tensor_parallel_size is {size}, but the mesh has {mesh.size} devices")
    return mesh or (meshes.of_size(size) if size and size > 1 else None)


def _choose_pipeline(model: object, mesh: Mesh | None, options: EngineOptions) -> tuple[Mesh, ...]:
    """The stages divide the user's mesh in its order, or else take the first devices."""
    stages, each = options.pipeline_parallel_size, options.tensor_parallel_size
    if stages == 1:
        return ()
    if isinstance(model, Model) and model.mesh:
        raise InputError("with pipeline_parallel_size, load the model without a mesh")
    if mesh is not None:
        mesh = meshes.check("mesh", mesh)
        each = options.given().get("tensor_parallel_size") or max(mesh.size // stages, 1)
        if mesh.size != stages * each:
            needed = f"{stages} stages of {each} device(s) need {stages * each}"
            raise InputError(f"the mesh has {mesh.size} devices, but {needed}")
    pipeline = meshes.of_pipeline(stages, each, mesh)
    has_peers = options.transfers_kv or meshes.union(pipeline).is_multi_process
    if "transfer_host" in options.given() and not has_peers:
        raise InputError("transfer_host has no effect with a single process and no prefill_workers")
    return pipeline
