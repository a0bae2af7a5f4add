"""The Engine for asyncio."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import operator
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from jaxtyping import PyTree

from fnllm.engine import console, followers, submission
from fnllm.engine.calls import CallPreparer, PreparedCall
from fnllm.engine.engine import Engine
from fnllm.engine.engine_thread import EngineThread, Submit
from fnllm.engine.output_queue import OutputQueue
from fnllm.engine.signature import described_as
from fnllm.errors import InputError
from fnllm.models.checkpoint import hub
from fnllm.models.spec import Model
from fnllm.outputs import Update
from fnllm.requests.sequence import Sequence
from fnllm.threads import in_background
from fnllm.validation import one_of

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate[Engine, P], T]
AsyncMethod = Callable[Concatenate["AsyncEngine", P], Coroutine[Any, Any, T]]

PREPARING_THREADS = 64  # So that calls with slow grammars do not hold the others up.


def _with_arguments_of(
    method: Callable[Concatenate[Any, P], object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """Shows them to type checkers, editors and `help`, for a method that passes its own on."""

    def decorate(fn: Callable[..., T]) -> Callable[..., T]:
        parameters = list(inspect.signature(method).parameters.values())
        vars(fn)["__signature__"] = inspect.signature(fn).replace(parameters=parameters)
        return fn

    return decorate


def _batched(prepare: Callable[Concatenate[CallPreparer, P], PreparedCall[T]]) -> AsyncMethod[P, T]:
    """For a method that waits for its own sequences."""

    async def call(self: "AsyncEngine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._call_batched(lambda preparer: prepare(preparer, *args, **kwargs))

    return described_as(prepare, call, "AsyncEngine")


def _between_steps(method: Method[P, T]) -> AsyncMethod[P, T]:
    @functools.wraps(method)
    async def call(self: "AsyncEngine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.call(lambda engine: method(engine, *args, **kwargs))

    return call


def _attribute(name: str) -> Any:
    return property(operator.attrgetter(f"engine.{name}"), doc="The Engine's.")


class AsyncEngine:
    """An `Engine` whose calls are awaited. It has the same options, and gives the same bits.

    The model is loaded by `async with`, or by `start`. Concurrent calls share the engine's batches.
    Cancelling a call, or leaving a stream, cancels its requests. The work is on other threads.
    """

    @_with_arguments_of(Engine.__init__)
    def __init__(self, model: hub.ModelName | Model, **keywords: Any) -> None:
        self._load: Callable[[], Engine] | None = functools.partial(Engine, model, **keywords)
        self._started: EngineThread | None = None
        self._owns_engine, self._is_closed = True, False

    @classmethod
    def from_engine(cls, engine: Engine) -> Self:
        """Wraps a running Engine, and takes its steps until `close`, which leaves it open."""
        self = cls.__new__(cls)
        self._load, self._owns_engine, self._is_closed = None, False, False
        self._attach(engine)
        return self

    async def start(self) -> None:
        """Loads the model on another thread. If this is cancelled, it is closed once loaded."""
        load, self._load = self._load, None  # So that given weights can be freed.
        if load is None:
            raise InputError("an AsyncEngine can be started only once")
        loading = in_background(load)
        try:
            self._attach(await asyncio.wrap_future(loading))
        except asyncio.CancelledError:
            loading.add_done_callback(_close_if_loaded)
            raise
        if self._is_closed:  # While it loaded.
            await self.close()
            self._thread.check()

    async def close(self) -> None:
        """Cancels every request, so that waiting calls raise `InputError`, and frees the engine."""
        self._load, self._is_closed = None, True
        if self._started:
            self._callers.shutdown(wait=False)
            await self._started.close(self._owns_engine)

    async def __aenter__(self) -> Self:
        if not self._started:
            await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    generate = _batched(CallPreparer.generate)
    chat = _batched(CallPreparer.chat)
    score = _batched(CallPreparer.score)
    embed = _batched(CallPreparer.embed)
    classify = _batched(CallPreparer.classify)

    explain = _between_steps(Engine.explain)
    identity = _between_steps(Engine.identity)
    fingerprint = _between_steps(Engine.fingerprint)
    wake_up = _between_steps(Engine.wake_up)
    warm_up = _between_steps(Engine.warm_up)

    tokenizer = _attribute("tokenizer")
    max_model_len = _attribute("max_model_len")
    vocab_size = _attribute("vocab_size")
    labels = _attribute("labels")
    sizing = _attribute("sizing")
    weight_version = _attribute("weight_version")
    is_sleeping = _attribute("is_sleeping")

    @_with_arguments_of(Engine.submit)
    async def stream(self, *args: Any, **keywords: Any) -> AsyncGenerator[Update, None]:
        """Yields the updates of one request, which starts when the first is asked for."""
        with self._healthy():
            prepare = submission.preparer(self.engine).submit
            sequences = await asyncio.to_thread(prepare, *args, **keywords)
        queue = _queue_for(sequences, eager=True)
        with self.delivering_to(queue) as submit:
            await submit(functools.partial(submission.submit, sequences))
            while not queue.is_drained:
                for update in await queue.take():
                    yield update

    async def call(self, fn: Callable[[Engine], T]) -> T:
        """`fn(engine)`, between two steps and on their thread. It must not step or generate."""
        return await self._thread.call(fn)

    @_with_arguments_of(Engine.update_params)
    async def update_params(self, params: PyTree, **keywords: Any) -> int:
        """Like the Engine's. Requests that must finish first stream on, while new ones wait."""
        waits = keywords.get("adapter") is None and keywords.get("running", "finish") == "finish"
        async with self._thread.drained() if waits else contextlib.nullcontext():
            return await self.call(lambda engine: engine.update_params(params, **keywords))

    async def sleep(self) -> None:
        """Lets the running requests finish, and frees the KV cache until `wake_up`."""
        async with self._thread.drained():
            await self.call(Engine.sleep)

    async def pause_generation(self, mode: Literal["keep", "wait"] = "keep") -> None:
        """Holds new requests back. Running ones stop with "keep", and finish with "wait"."""
        if one_of("keep", "wait")("mode", mode) == "wait":
            async with self._thread.drained():
                self._thread.set_paused(True)
        else:
            self._thread.set_paused(True)
            await self.call(lambda _: None)  # Until the step that is running has ended.

    async def resume_generation(self) -> None:
        self._thread.set_paused(False)

    @property
    def is_paused(self) -> bool:
        return self._thread.is_paused

    @property
    def kv_cache_usage(self) -> tuple[float, ...]:
        """The Engine's. While requests run, it is read between steps, at most twice a second."""
        return self._thread.kv_cache_usage

    @property
    def engine(self) -> Engine:
        """The Engine itself. Give `call` any of its methods that waits for a step."""
        return self._thread.engine

    async def check_health(self) -> None:
        """Raises what a request would, if the engine has failed or is closed."""
        self._thread.check()

    # For a server, which submits a reply's requests together and reads their updates in bulk.

    def delivering_to(self, *queues: OutputQueue) -> contextlib.AbstractContextManager[Submit]:
        """Yields a `call` with which to submit the queues' requests. Leaving cancels them."""
        return self._thread.delivering_to(*queues)

    def fail(self, error: Exception) -> None:
        """Stops stepping. Every waiting or later call raises a copy of `error`."""
        self._thread.fail(error)

    @property
    def crashed(self) -> bool:
        """Whether a step has raised an exception."""
        return self._thread.crashed

    def _attach(self, engine: Engine) -> None:
        if followers.hosts_of(engine):  # No other process could make its calls in the same order.
            followers.lead(engine)
        self._callers = concurrent.futures.ThreadPoolExecutor(PREPARING_THREADS, "call")
        self._started = EngineThread(engine)

    @property
    def _thread(self) -> EngineThread:
        if not self._started:
            raise InputError("the AsyncEngine has not started; use `async with`, or await start()")
        return self._started

    @contextlib.contextmanager
    def _healthy(self) -> Iterator[None]:
        """Other threads find a failed engine closed, as if their caller were at fault."""
        self._thread.check()
        try:
            yield
        except InputError:
            self._thread.check()
            raise

    async def _call_batched(self, prepare: Callable[[CallPreparer], PreparedCall[T]]) -> T:
        with self._healthy():
            call = await self._off_loop(lambda: prepare(submission.preparer(self.engine)))
            await self._run(call.sequences, call.progress)
            return await self._off_loop(call.result)

    async def _off_loop(self, fn: Callable[[], T]) -> T:
        self._thread.check()  # A closed engine has shut the threads down.
        return await asyncio.wrap_future(self._callers.submit(fn))

    async def _run(self, sequences: list[Sequence], progress: bool | None) -> None:
        queue = _queue_for(sequences, eager=False)
        with self.delivering_to(queue) as submit:
            await submit(functools.partial(submission.submit, sequences))
            # There is no bar by default, since concurrent calls would each show one.
            with console.progress_bar(len(sequences), bool(progress)) as advance:
                while not queue.is_drained:
                    advance(sum(x.completion is not None for x in await queue.take()))
        for x in sequences:
            if x.never_admitted and x.completion:
                raise InputError(str(x.completion.stop_reason))


def _close_if_loaded(loading: concurrent.futures.Future[Engine]) -> None:
    if not loading.exception():
        loading.result().close()


def _queue_for(sequences: list[Sequence], eager: bool) -> OutputQueue:
    return OutputQueue({x.request_id for x in sequences}, len(sequences), eager)
