"""A model of the device and the host tier. It carries out plans, and checks what tokens see."""

import dataclasses

import numpy as np

from fnllm.arrays import OUT_OF_RANGE
from fnllm.scheduler.plan import NO_TOKEN, Finish, RunProgress


@dataclasses.dataclass
class Row:
    tokens: tuple  # All that it will have, up to its limit.
    length: int
    computed: int
    accepted: int = 0  # Drafts that its stored state lacks.


class Memory:
    """In place of keys and values, or of a state, a slot holds a hash of the tokens up to it."""

    def __init__(self, config):
        self.config, self.layout = config, config.layout
        self.arena = np.zeros((config.units * self.layout.unit_sheets, config.page_size), np.int64)
        self.tables = np.zeros((len(config.pages), config.rows, config.max_pages), int)
        self.host, self.rows, self.tokens = {}, {}, {}
        self.accept = np.random.default_rng(0).integers  # From the number of results to pick among.
        self.offer = config.drafts
        self.requests, self.adapters = {}, {}  # By row, and by slot.

    def run(self, plan, decisions):
        for row in np.flatnonzero(plan.folds):
            assert plan.folds[row] == self.rows[row].accepted
            self.advance_state(row, 0)
        for pool, sheet, number in listed(plan.stores):
            self.host[pool, number] = self.page(pool, sheet).copy()
        self.move(plan.new_rows)
        for row in np.flatnonzero(decisions.loaded):
            self.adapters[decisions.slot[row]] = self.requests[row].adapter
        for row in np.flatnonzero(decisions.encoded):
            for page, content in self.cross_pages(row):
                page[:] = content
        progress = self.compute(plan.batch, decisions.steps)
        self.copy(plan.snapshots)
        for pool, number, sheet in listed(plan.loads):
            self.page(pool, sheet)[:] = self.host[pool, number]
        self.copy(plan.compaction)
        for pool, source, destination in listed(plan.compaction):
            self.tables[pool][self.tables[pool] == source] = destination
        return progress

    def spoil(self):
        """After new weights, no token may see anything that either tier holds."""
        for pages in self.arena, *self.host.values():
            pages[:] = -1
        for row in self.rows.values():
            row.computed = (
                0  # A finished row's drafts may still be folded into a page that is free.
            )

    def page(self, pool, sheet):
        assert sheet + self.layout.depths[pool] <= len(self.arena)
        return self.arena[sheet : sheet + self.layout.depths[pool]]

    def copy(self, copies):
        for pool, source, destination in listed(copies):
            self.page(pool, destination)[:] = self.page(pool, source)

    def move(self, new_rows):
        for i, row in enumerate(new_rows.row[: new_rows.total]):
            self.rows[row] = Row(self.tokens[row], new_rows.length[i], new_rows.computed[i])
            self.tables[:, row] = new_rows.sheets[:, new_rows.at[i] :][:, : self.tables.shape[2]]
        self.copy(new_rows.copies)

    def compute(self, batch, steps):
        new, paged = batch.page_row != OUT_OF_RANGE, self.layout.paged
        self.tables[:paged, batch.page_row[new], batch.page_place[new]] = batch.page_sheets[:, new]
        progress = RunProgress(*np.zeros((5, self.config.results, len(batch.row)), np.int32))
        progress.token[:] = NO_TOKEN
        for step in range(steps):
            sizes = batch.size if steps == 1 else np.int32(batch.size > step)
            runs = [
                (run, row, size)
                for run, (row, size) in enumerate(zip(batch.row, sizes, strict=True))
                if size and self.rows[row].computed + 1 < len(self.rows[row].tokens)
            ]
            for _, row, size in runs:
                for slot, content in self.slots(row, size, with_window=False):
                    slot[:] = content
            for _, row, size in runs:
                for slot, content in self.slots(row, size, with_window=True):
                    assert slot.tolist() == content
            for run, row, size in runs:
                assert self.adapters.get(batch.slot[run], 0) == self.requests[row].adapter
                assert all((page == content).all() for page, content in self.cross_pages(row))
                results = RunProgress(*(x[step:, run] for x in progress))
                self.verify(row, size, batch.drafts[run], results)
        return progress

    def verify(self, row, size, drafts, results):
        """Accepts some of a run's drafts, spoils the slots of the rest, and fills in `results`."""
        own, accepted = self.rows[row], self.accept(1 + drafts)
        self.advance_state(row, size - drafts)
        results.drafted[1 : 1 + drafts] = 1
        for i, tokens in enumerate([size - drafts] + [1] * accepted):
            own.computed += tokens
            results.size[i] = tokens
            if own.computed == own.length:
                results.token[i], results.offer[i] = own.tokens[own.length], self.offer
                own.length += 1
            results.finish[i] = Finish.LENGTH * (own.computed + 1 == len(own.tokens))
        own.accepted = accepted
        for slot, _ in self.slots(row, drafts - accepted, with_window=False):
            slot[:] = -1

    def advance_state(self, row, certain):
        own = self.rows[row]
        if self.layout.recurrent:
            state, stored = self.page(-1, self.tables[-1, row, 0]), own.computed - own.accepted
            assert own.computed == 0 or (state == hash(own.tokens[:stored])).all()
            state[:] = hash(own.tokens[: own.computed + certain])

    def fill(self, row, pool, place):
        """Gives a page what another worker would have computed for it."""
        own, size = self.rows[row], self.layout.page_size
        page = self.page(pool, self.tables[pool, row, place])
        if pool < self.layout.paged:
            for layer, offset in np.ndindex(page.shape):
                end = place * size + offset + 1
                page[layer, offset] = hash((pool, layer, own.tokens[:end])) * (end <= own.computed)
        elif self.layout.cross:
            page[:] = list(self.cross_pages(row))[place][1]
        else:
            page[:] = hash(own.tokens[: own.computed])

    def cross_pages(self, row):
        source = tuple(self.requests[row].source)
        for place in range(-(-len(source) // self.layout.page_size)):
            yield self.page(-1, self.tables[-1, row, place]), hash((place, source))

    def slots(self, row, size, with_window):
        first = self.rows[row].computed
        for pool, span in enumerate(self.layout.spans):
            for position in range(max(first + 1 - span, 0) if with_window else first, first + size):
                place, offset = divmod(position, self.layout.page_size)
                prefix = self.rows[row].tokens[: position + 1]
                slot = self.page(pool, self.tables[pool, row, place])[:, offset]
                yield slot, [hash((pool, layer, prefix)) for layer in range(len(slot))]


def listed(copies):
    for pool, columns in enumerate(zip(*copies, strict=True)):
        for source, destination in zip(*columns, strict=True):
            if source != OUT_OF_RANGE:
                yield pool, source, destination
