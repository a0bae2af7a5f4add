"""A model of the arena and the host tier. It carries out plans, and checks what tokens see."""

import numpy as np

from fnllm.arrays import NOWHERE


class Memory:
    """In place of keys and values, a slot holds a hash of its layer and of the tokens up to it."""

    def __init__(self, config):
        self.layout = config.layout
        self.arena = np.zeros((config.units * self.layout.unit_sheets, config.page_size), np.int64)
        self.tables = np.zeros((len(config.pages), config.rows, config.max_pages), int)
        self.host, self.computed, self.tokens = {}, {}, {}

    def run(self, plan):
        for pool, sheet, number in listed(plan.stores):
            self.host[pool, number] = self.page(pool, sheet).copy()
        self.move(plan.moves)
        self.compute(plan.batch)
        for pool, number, sheet in listed(plan.loads):
            self.page(pool, sheet)[:] = self.host[pool, number]
        for pool, source, destination in listed(plan.compaction):
            self.page(pool, destination)[:] = self.page(pool, source)
            self.tables[pool][self.tables[pool] == source] = destination

    def page(self, pool, sheet):
        assert sheet + self.layout.depths[pool] <= len(self.arena)
        return self.arena[sheet : sheet + self.layout.depths[pool]]

    def move(self, moves):
        for i in range(moves.total):
            self.computed[moves.row[i]] = moves.computed[i]
            self.tables[:, moves.row[i]] = moves.sheets[:, moves.at[i] :][:, : self.tables.shape[2]]
        for i in range(moves.copies):
            for pool, pair in enumerate(zip(moves.source[i], moves.destination[i], strict=True)):
                self.page(pool, pair[1])[:] = self.page(pool, pair[0])

    def compute(self, batch):
        new = batch.page_row != NOWHERE
        self.tables[:, batch.page_row[new], batch.page_place[new]] = batch.page_sheets[:, new]
        runs = [(row, size) for row, size in zip(batch.row, batch.size, strict=True) if size]
        for row, size in runs:
            for slot, content in self.slots(row, self.computed[row], size, with_window=False):
                slot[:] = content
        for row, size in runs:
            for slot, content in self.slots(row, self.computed[row], size, with_window=True):
                assert slot.tolist() == content
            self.computed[row] += size

    def slots(self, row, first, size, with_window):
        for pool, span in enumerate(self.layout.spans):
            for position in range(max(first + 1 - span, 0) if with_window else first, first + size):
                place, offset = divmod(position, self.layout.page_size)
                prefix = self.tokens[row][: position + 1]
                slot = self.page(pool, self.tables[pool, row, place])[:, offset]
                yield slot, [hash((pool, layer, prefix)) for layer in range(len(slot))]


def listed(copies):
    for pool, columns in enumerate(zip(*copies, strict=True)):
        for source, destination in zip(*columns, strict=True):
            if source != NOWHERE:
                yield pool, source, destination
