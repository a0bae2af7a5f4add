"""Makes token masks on threads, and says which rows must sit out a step because theirs is late.

The engine waits for masks that have been quick. Those of a slow sequence are made between its
steps, while the others go on. One thread at a time works on a sequence, and gives its matcher the
same calls either way, so timing changes no mask and no error.
"""

import collections
import concurrent.futures
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Collection

from fnllm.device.mask_inputs import MaskInputs
from fnllm.requests.sequence import Sequence
from fnllm.sampling.logits_processors import Masks
from fnllm.structured_output.grammar_compiler import Mask
from fnllm.structured_output.token_masker import TokenMasker

# A sequence is slow while its masks have taken `SLOW_SECONDS` more CPU time than `MASK_SECONDS` a
# step. The excess is capped, so that one costly mask is soon made up for.
MASK_SECONDS, SLOW_SECONDS, MOST_EXCESS_SECONDS = 0.001, 0.005, 0.03
# Waits are counted in intervals, so that a pause of the whole process makes no mask late. One
# within a step is longer, since a row that misses it must be computed again.
INTERVAL_SECONDS, INTERVALS_BEFORE_STEP, INTERVALS_IN_STEP = 0.002, 25, 100
# Cheap masks are mostly Python, and more threads would only contend for the GIL. So another thread
# joins in only after an interval in which few masks were begun.
FEW_MASKS = 10


@dataclasses.dataclass(eq=False)
class _MaskedRow:
    """While it has `work`, only the thread that does that may change it."""

    sequence: Sequence
    generated: int = -1  # The length of the output that the masker has been given.
    work: Callable[[], None] | None = None
    excess: float = 0  # In seconds.
    masker: TokenMasker = dataclasses.field(init=False)
    masks: list[Mask] = dataclasses.field(default_factory=list)

    @property
    def is_slow(self) -> bool:
        return self.excess > SLOW_SECONDS

    def start(self) -> None:
        self.masker = self.sequence.token_masker()

    def advance(self, generated: int, latest: list[int], drafts: list[int]) -> None:
        self.masker.advance(generated, latest)
        self.masks = self.masker.masks(drafts)


class MaskRunner:
    def __init__(self, cores: int, is_cpu: bool, is_alone: bool) -> None:
        """An accelerator hides quick masks behind its forward pass. A CPU has nothing to gain.

        Only a process that `is_alone` gives up on a mask within a step. Those of a mesh would have
        to agree on that between the forward pass and the sampler of every step.
        """
        self._rows: dict[int, _MaskedRow] = {}
        self._missed: set[int] = set()
        self._intervals_in_step = INTERVALS_IN_STEP if is_alone else math.inf
        self._makes_all_ahead, self._most_awaited = is_cpu, max(cores, 2)
        # It has threads to spare, since some may still be busy with masks that turned out late.
        self._awaited = concurrent.futures.ThreadPoolExecutor(4 * self._most_awaited, "masks")
        self._background = concurrent.futures.ThreadPoolExecutor(max(cores // 2, 1), "slow-masks")
        self._finished = threading.Event()
        self._error: BaseException | None = None

    @property
    def is_busy(self) -> bool:
        return any(x.work for x in self._rows.values())

    def add(self, row: int, sequence: Sequence) -> None:
        self._rows[row] = _MaskedRow(sequence)

    def remove(self, row: int) -> None:
        """A mask that has been begun is finished, and dropped."""
        self._rows.pop(row, None)
        self._missed.discard(row)

    def close(self) -> None:
        self._rows = {}
        for pool in self._awaited, self._background:
            pool.shutdown(wait=False, cancel_futures=True)

    def masks_any(self, rows: Collection[int]) -> bool:
        return not self._rows.keys().isdisjoint(rows)

    def failure(self, row: int) -> str:
        return self._rows[row].masker.failure

    def prepare(self, in_flight: Collection[int]) -> list[int]:
        """Begins masks before a step is planned, and returns the rows that are late for it.

        A slow row is late after each of its steps, which also keeps drafts from it.
        """
        self._finished.clear()
        begun = {x for row, x in self._rows.items() if self._give_work(x, row in in_flight)}
        quick = [x for x in self._rows.values() if x in begun and not x.is_slow]
        for x in self._rows.values():
            if x in begun and x.is_slow:
                self._background.submit(self._work, x)
        self._make(quick, INTERVALS_BEFORE_STEP)
        rows = self._rows.items()
        late = [i for i, x in rows if x.work or (x.is_slow and (x in begun or i in in_flight))]
        self._raise_error()
        return late

    def wait(self, seconds: float) -> None:
        """Until some mask has been finished since `prepare`, but no longer than that."""
        self._finished.wait(seconds)

    def fill(self, masks: Masks, rows: list[int], mask_inputs: MaskInputs) -> None:
        """Writes into blank `Masks` those of a batch's `rows`, given its `MaskInputs` in NumPy.

        It leaves out those that take too long, whose rows `take_missed` then returns.
        """
        due = []
        for row, samples, generated, latest, drafts in zip(
            rows, *(column.tolist() for column in mask_inputs), strict=False
        ):
            if samples and (x := self._rows.get(row)):
                if samples == 1 and generated == x.generated:
                    x.masks = x.masker.masks([])
                else:
                    x.work = functools.partial(x.advance, generated, latest, drafts[: samples - 1])
                    x.generated = generated
                due.append((row, samples, x))
        self._make([x for _, _, x in due if x.work], self._intervals_in_step)
        self._missed = {row for row, _, x in due if x.work}
        self._raise_error()
        used = 0
        for row, samples, x in due:
            if row not in self._missed:
                masks.first[row], masks.bits[used : used + len(x.masks)] = used, x.masks
                used += samples

    def take_missed(self) -> list[int]:
        """The rows that the last step sampled without their masks."""
        missed, self._missed = self._missed, set()
        return sorted(missed)

    def _give_work(self, x: _MaskedRow, is_in_flight: bool) -> bool:
        """Says whether the row now has a mask to make ahead of its step."""
        tokens = x.sequence.token_ids
        if x.generated < 0:
            x.work = x.start
        elif x.generated == len(tokens) or is_in_flight or x.sequence.completion:
            return False
        elif x.is_slow or self._makes_all_ahead:
            x.work = functools.partial(x.advance, len(tokens), tokens[x.generated :], [])
        else:
            return False
        x.generated = len(tokens)
        return True

    def _make(self, rows: list[_MaskedRow], intervals: float) -> None:
        """Waits so long for the rows' work. What is not begun by then goes to the background."""
        if not rows:
            return
        queue = collections.deque(rows)

        def drain(take: Callable[[_MaskedRow], object]) -> None:
            while True:
                try:
                    x = queue.popleft()
                except IndexError:
                    return
                take(x)

        threads, left = [self._awaited.submit(drain, self._work)], len(rows)
        while intervals and concurrent.futures.wait(threads, INTERVAL_SECONDS).not_done:
            is_held_up, left, intervals = left - len(queue) < FEW_MASKS, len(queue), intervals - 1
            if is_held_up and left and len(threads) < self._most_awaited:
                threads.append(self._awaited.submit(drain, self._work))
        drain(lambda x: self._background.submit(self._work, x))

    def _work(self, x: _MaskedRow) -> None:
        assert x.work
        began = time.thread_time()
        try:
            if x.sequence.row is not None:  # It may have been cancelled meanwhile.
                x.work()
        except BaseException as error:  # A panic in llguidance is no `Exception`.
            self._error = error
        excess = x.excess + time.thread_time() - began - MASK_SECONDS
        x.excess, x.work = min(max(excess, 0), MOST_EXCESS_SECONDS), None
        self._finished.set()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error
