"""The routes by which a trainer pauses the server and gives it new weights."""

import asyncio
import contextlib
from pathlib import Path

from fnllm.engine.async_engine import AsyncEngine
from fnllm.engine.engine import Engine
from fnllm.engine.output_queue import raise_copy
from fnllm.errors import EngineDeadError
from fnllm.server import checkpoint_paths
from fnllm.server.protocol import (
    SHUTTING_DOWN,
    LoadLoraAdapterRequest,
    PauseQuery,
    RequestBody,
    UpdateWeightsRequest,
)
from fnllm.server.served_models import ServedModels
from fnllm.validation import JsonObject


class WeightUpdateHandlers:
    """Each takes a request's fields, and returns its reply's."""

    def __init__(self, served: ServedModels, engine: AsyncEngine) -> None:
        self._served, self._engine = served, engine
        self._allowed = Path(served.options.allowed_weights_dir)
        # Calls take effect in the order that they came, and one checkpoint is in memory at a time.
        self._turn = asyncio.Lock()
        self._is_shutting_down = False

    async def end_pauses(self) -> None:
        """Later ones too, since no client can reach a server that is shutting down to end them."""
        self._is_shutting_down = True
        if self._engine.is_paused:
            with contextlib.suppress(EngineDeadError):
                await self._engine.resume_generation()

    async def pause(self, fields: JsonObject) -> JsonObject:
        query = PauseQuery.read(fields)
        async with self._turn:
            if not self._is_shutting_down:
                await self._engine.pause_generation(query.mode)
            if self._is_shutting_down:  # Perhaps since the pause began.
                await self.end_pauses()
                raise_copy(SHUTTING_DOWN)
        return {"status": "paused"}

    async def resume(self, fields: JsonObject) -> JsonObject:
        RequestBody.read(fields)
        async with self._turn:
            await self._engine.resume_generation()
        return {"status": "resumed"}

    async def is_paused(self, fields: JsonObject) -> JsonObject:
        RequestBody.read(fields)
        return {"is_paused": self._engine.is_paused}

    async def weight_info(self, fields: JsonObject) -> JsonObject:
        RequestBody.read(fields)
        return await self._engine.call(self._versions)

    async def update_weights(self, fields: JsonObject) -> JsonObject:
        body = UpdateWeightsRequest.read(fields)
        async with self._turn:
            folder = await asyncio.to_thread(checkpoint_paths.find, self._allowed, body.weight_dir)
            weights = await asyncio.to_thread(self._served.read_weights, folder)
            return await self._update(weights, None, body.weight_version)

    async def load_lora_adapter(self, fields: JsonObject) -> JsonObject:
        body = LoadLoraAdapterRequest.read(fields)
        self._served.check_loadable(body.lora_name)
        async with self._turn:
            folder = await asyncio.to_thread(checkpoint_paths.find, self._allowed, body.lora_path)
            adapter = await asyncio.to_thread(self._served.read_adapter, folder)
            reply = await self._update(adapter, body.lora_name, body.weight_version)
            self._served.add_loaded(body.lora_name)
        return reply

    async def _update(self, params: object, adapter: str | None, version: int | None) -> JsonObject:
        number = await self._engine.update_params(
            params, adapter=adapter, running="continue", version=version
        )
        return {"status": "ok", "weight_version": number}

    def _versions(self, engine: Engine) -> JsonObject:
        """An adapter of `--lora_modules` has had no update, so it has the model's version."""
        loaded = {k: x if isinstance(x, str) else None for k, x in self._served.adapters.items()}
        models = {name: engine.weight_version_for(x) for name, x in loaded.items()}
        return {"weight_version": engine.weight_version, "models": models}
