"""The routes by which a trainer pauses the server and gives it new weights."""

import asyncio
from pathlib import Path

from fnllm.engine.engine import Engine
from fnllm.server import checkpoint_paths
from fnllm.server.engine_thread import EngineThread
from fnllm.server.protocol import (
    LoadLoraAdapterRequest,
    PauseQuery,
    RequestBody,
    UpdateWeightsRequest,
)
from fnllm.server.served_models import ServedModels
from fnllm.validation import JsonObject


class WeightUpdateHandlers:
    """Each takes a request's fields, and returns its reply's."""

    def __init__(self, served: ServedModels, engine_thread: EngineThread) -> None:
        self._served, self._engine_thread = served, engine_thread
        self._allowed = Path(served.options.allowed_weights_dir)
        # Calls take effect in the order that they came, and one checkpoint is in memory at a time.
        self._turn = asyncio.Lock()

    async def pause(self, fields: JsonObject) -> JsonObject:
        query = PauseQuery.read(fields)
        async with self._turn:
            await self._engine_thread.pause(drain=query.mode == "wait")
        return {"status": "paused"}

    async def resume(self, fields: JsonObject) -> JsonObject:
        RequestBody.read(fields)
        async with self._turn:
            self._engine_thread.check()
            self._engine_thread.resume()
        return {"status": "resumed"}

    async def is_paused(self, fields: JsonObject) -> JsonObject:
        RequestBody.read(fields)
        return {"is_paused": self._engine_thread.is_paused}

    async def weight_info(self, fields: JsonObject) -> JsonObject:
        RequestBody.read(fields)
        return await self._engine_thread.call(self._versions)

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
        def update(engine: Engine) -> int:
            return engine.update_params(
                params, adapter=adapter, running="continue", version=version
            )

        return {"status": "ok", "weight_version": await self._engine_thread.call(update)}

    def _versions(self, engine: Engine) -> JsonObject:
        """An adapter of `--lora_modules` has had no update, so it has the model's version."""
        loaded = {k: x if isinstance(x, str) else None for k, x in self._served.adapters.items()}
        models = {name: engine.weight_version_for(x) for name, x in loaded.items()}
        return {"weight_version": engine.weight_version, "models": models}
