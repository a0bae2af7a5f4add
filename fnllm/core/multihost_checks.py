"""Checks that the processes of a mesh, each of which holds a share, were given one model."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fnllm import identity
from fnllm.models.checkpoint import hub
from fnllm.models.checkpoint.checksum import local_checksum
from fnllm.models.spec import Model
from fnllm.models.weight_spec import Weights
from fnllm.runtime.multihost import SingleHost


def require_same_files(
    hosts: SingleHost, what: str, name: hub.ModelName, model: Model, with_weights: bool
) -> None:
    """A process loads only its own share of the weights, so here it reads their files whole."""
    folder = hub.find(name)
    files = [folder / x for x in hub.weight_files(folder)] if with_weights else []
    with ThreadPoolExecutor() as pool:
        contents = list(pool.map(_file_digest, files))
    settings = identity.of_settings(folder, model, with_tokenizer=False)
    hosts.require_equal({f"{what}'s files": identity.digest([settings, contents])})


def require_same_weights(hosts: SingleHost, model: Model, given: Weights) -> None:
    """For weights in memory. A weight that spans the processes is one and the same already."""
    if model.mesh and model.mesh.is_multi_process:
        are_shares = len(given["final_norm"]) > model.width
        hosts.require_equal({"the weights": local_checksum(model, given, are_shares)})


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
