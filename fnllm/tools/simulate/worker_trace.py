"""Records a simulated worker's steps as an Engine's trace, by the Engine's own history."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from fnllm.core.output_processor import process_outputs
from fnllm.device.sampling import Sampled
from fnllm.requests.sequence import Sequence
from fnllm.runtime.model_runner import StepResult
from fnllm.sampling.params import SamplingParams
from fnllm.scheduler.decisions import Reason
from fnllm.scheduler.state import Route
from fnllm.tools.simulate.cost_model import MILLISECOND, SECOND
from fnllm.tools.simulate.state import StepRecord
from fnllm.tools.simulate.worker_config import WorkerConfig
from fnllm.tracing import header, recorder
from fnllm.tracing.history import RequestHistory


class WorkerTrace:
    """Requests go by their numbers on this worker, and times are in nanoseconds."""

    def __init__(self, folder: str, model: object, role: WorkerConfig) -> None:
        arguments = {"weights": False, "weight_version": 0, "skip_tokenizer_init": True}
        about = header.describe(
            model, role.options, role.sizing, role.config, "none", role.overlap, arguments
        )
        self._recorder = recorder.Recorder(
            folder, dataclasses.replace(about, device=header.SIMULATED), decode=None
        )
        self._history = RequestHistory(role.config.rows, self._recorder)
        self._lag = role.stages - 1 + role.overlap
        self._open: dict[int, Sequence] = {}
        self._by_row: dict[int, Sequence] = {}
        self.close = self._recorder.close

    def submit(
        self, time: int, name: Hashable, prompt: list[int], limit: int, route: Route
    ) -> None:
        params = SamplingParams(max_tokens=limit - len(prompt), temperature=0, ignore_eos=True)
        sequence = Sequence(request_id=name, prompt=prompt, params=params, limit=limit, route=route)
        self._history.submit(time / SECOND, sequence)
        self._open[sequence.number] = sequence

    def assign_row(self, time: int, number: int, row: int) -> None:
        self._by_row[row] = self._open[number]
        self._history.assign_row(time / SECOND, self._open[number], row)

    def event(self, time: int, event: str, rows: list[int]) -> None:
        self._history.event(time / SECOND, event, rows)

    def step(self, began: int, committed: int, record: StepRecord) -> None:
        history, decisions, plan = self._history, record.decisions, self._history.step - self._lag
        history.decide(began / SECOND, began // MILLISECOND, decisions, self._by_row)
        for row in np.flatnonzero(decisions.reason == Reason.STARTED).tolist():
            if self._by_row[row].cached_tokens is None:
                self._by_row[row].cached_tokens = int(decisions.reused[row])
        if not record.size.any():
            return
        # No model ran, so there are no logprobs.
        shape = record.progress.token.shape
        logprobs, top = np.full(shape, np.nan, np.float32), np.zeros((*shape, 0))
        sampled = Sampled._make([record.progress, logprobs, top, top])
        runs = np.flatnonzero(record.progress.size[0])
        rows = dict(zip(runs.tolist(), np.asarray(record.row)[runs].tolist(), strict=True))
        result = StepResult(plan, rows, decisions, sampled, None, {})
        history.commit(now := committed / SECOND, result)
        for sequence, _ in process_outputs(result, self._by_row, _no_mask_fails, now, []):
            history.end(now, sequence)

    def end(self, time: int, number: int, error: str) -> None:
        """Unless it has finished, it has failed with `error`, or else been cancelled."""
        sequence = self._open.pop(number)
        if error:
            sequence.fail(error)
        self._history.end(time / SECOND, sequence)


def _no_mask_fails(row: int) -> str:
    raise AssertionError(f"row {row} is at a dead end, but a simulation has no masks")
