"""Finds the model that an Engine is given, and puts its weights on the devices."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Mapping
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


class ModelSource(NamedTuple):
    name: hub.ModelName
    model: Model
    weights: Weights | None  # The user's, to take in place of the checkpoint's.
    weight_version: int = 0


def find(
    model: hub.ModelName | Model,
    options: EngineOptions,
    weights: Weights | None = None,
    mesh: Mesh | None = None,
) -> ModelSource:
    mesh = _choose_mesh(model, mesh, options)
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
        return ModelSource(name, spec.on_mesh(mesh), None)
    if options.load_format == "dummy":
        raise InputError("give weights or load_format dummy, but not both")
    if options.children:
        raise InputError("the prefill_workers that an Engine starts cannot take weights in memory")
    if not isinstance(model, Model) and isinstance(weights, Mapping):
        spec = loader.with_head(spec, "head" in weights)
    spec = spec.on_mesh(mesh)
    return ModelSource(name, spec, weight_update.checked(spec, weights))


def unchanged(model: hub.ModelName | Model) -> contextlib.AbstractContextManager[None]:
    """Raises if a folder is saved over during a start, which reads its files one after another."""
    if isinstance(model, str | os.PathLike) and Path(model).expanduser().is_dir():
        return file_stats.unchanged(hub.find(model))
    return contextlib.nullcontext()


def load(source: ModelSource, options: EngineOptions) -> tuple[Model, Model | None, Weights]:
    """Both models and their weights, once a plan from the configs has shown that they can fit.

    The models are those of the files, which can overrule a config.
    """
    model, dtype = source.model, loader.resolve_dtype(options.dtype)
    backend = static.choose_backend(options.kernels, dtype, model)
    format = weight_formats.named(options.quantization)
    widen = static.widens(backend, dtype)
    if not widen and source.weights is None:
        model = loader.unwidened(model, source.name)
    elif not widen and source.weights:
        model = model.with_matrix_dtype(matrix_dtype(model, source.weights))
    devices = len(model.mesh.local_devices) if model.mesh else 1
    machine = probe.read(which=meshes.first_device(model.mesh)).among(devices)
    loaded = planner.after_loading(model, options, machine, devices)
    planner.plan(model, options, [loaded], backend=backend)
    if backend is Backend.PALLAS:
        planner.check_kernels(model, options, machine)

    def read(name: hub.ModelName, model: Model, mtp: bool = False) -> tuple[Model, Weights]:
        if options.load_format == "dummy":
            model = model if widen else loader.unwidened(model, name)
            return model, dummy_weights(model, dtype, format)
        return loader.read(name, dtype, model.mesh, options.quantization, widen, mtp)

    draft = planner.read_draft_model(model, options)
    if source.weights is None:
        model, weights = read(source.name, model)
    else:
        empty = weight_update.allocate(model, dtype, format)
        weights = weight_update.overwrite(model, empty, source.weights)
    if draft:
        name = options.draft_model or source.name
        draft, draft_weights = read(name, draft.on_mesh(model.mesh), options.uses_mtp)
        if isinstance(draft, MtpHead) and source.weights is not None:
            draft_weights = weight_update.copy_lm_head(draft, draft_weights, model, source.weights)
        weights = weights | {"draft": draft_weights}
    return model, draft, weights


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
    mesh = mesh or (meshes.of_size(size) if size and size > 1 else None)
    if mesh and mesh.is_multi_process and options.transfers_kv:
        raise InputError("a mesh of several processes cannot be a prefill worker, or use any")
    return mesh
