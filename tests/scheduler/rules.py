"""The rules of admission and of the transfer gate in plain Python, where nothing is shared."""

import dataclasses
import math

STARTED = "running", "in_transfer", "received"


@dataclasses.dataclass(eq=False)
class Request:
    row: int
    prompt: int
    limit: int
    source: int
    adapter: int
    remote: bool
    state: str = "waiting"
    generated: int = 0
    pages: int = 0  # Of self KV, held.
    skipped: int = 0
    was_remote: bool = False


def gate(budget, active, costs):
    """How many of the candidates pass, and whether the worker is blocked."""
    passed = 0
    for cost in costs:
        if budget and active + cost > budget and (passed or active):
            break
        passed, active = passed + 1, active + cost
    return passed, bool(costs) and not passed


class Worker:
    def __init__(self, config, policy, gates):
        self.config, self.policy, self.gates = config, policy, gates
        self.requests, self.admitted = [], []  # In order of arrival, and of admission.

    def pages(self, tokens):
        return math.ceil(tokens / self.config.page_size)

    def wanted(self, x):
        ahead = x.prompt + x.generated if self.policy == "max_utilization" else x.limit - 1
        return self.pages(ahead)

    def charged(self):
        states = ["admitted", *(STARTED if self.gates.charge_in_transfer else ["running"])]
        return [x for x in self.requests if x.state in states]

    def shortage(self, *more):
        """The first ledger that is overdrawn, if `more` are charged too."""
        charged = {*self.charged(), *more}
        holding = {x for x in self.requests if x.state in STARTED} | charged
        kv = sum(max(x.pages, self.wanted(x) * (x in charged)) for x in holding)
        balances = {
            "slots": self.config.max_num_seqs - len(charged),
            "adapters": self.config.adapter_slots - len({x.adapter for x in charged} - {0}),
            "kv": self.config.pages[0] - kv,
            "cross_kv": self.config.pages[1] - sum(self.pages(x.source) for x in holding),
        }
        return [name for name, left in balances.items() if left < 0]

    def send_back(self, x):
        x.state, x.pages = "waiting", 0

    def end_transfer(self, x, well):
        x.state, x.remote, x.was_remote = "received", False, True
        if not well:
            self.send_back(x)

    def admit(self, listed, said):
        """Returns those admitted, and the ledgers that stopped the list."""
        passed = []
        for x in listed:
            short = self.shortage(x)
            if short[:1] == ["adapters"] and x.skipped < self.config.adapter_patience:
                x.skipped += 1
                said[x.row] = "skipped", ["adapters"]
            elif short:
                said[x.row] = "short", short if "kv" in short[0] else short[:1]
                return passed, short[0]
            else:
                x.state = "admitted"
                self.admitted = [y for y in self.admitted if y is not x] + [x]
                passed.append(x)
        return passed, None

    def step(self, failed=()):
        """Returns the rows computed, whether blocked, and each reason with its possible ledgers."""
        said = {x.row: ("transfer_failed", []) for x in failed}
        for x in failed:
            self.end_transfer(x, well=False)
        while self.shortage():
            victim = [x for x in self.admitted if x in self.charged()][-1]
            self.send_back(victim)
            said[victim.row] = "preempted", ["kv"]
        is_open = "preempted" not in [reason for reason, _ in said.values()]
        waiting = [x for x in self.requests if x.state == "waiting" and x.row not in said]
        held = self.policy == "static_batch" and bool(self.charged())
        said |= {x.row: ("held_by_policy" if held else "queued", []) for x in waiting}

        for x in self.requests:
            if x.state == "received":
                short = self.shortage(x)
                x.state = "received" if short else "running"
                said[x.row] = ("stalled", short[:1]) if short else ("received", [])
        started = [x for x in self.admitted if x.state in STARTED]
        if started and all(x.state == "received" for x in started):
            self.send_back(started[-1])
            said[started[-1].row] = "preempted", said[started[-1].row][1]
        is_open &= not held and all(x.state != "received" for x in self.requests)

        remote = []
        for x in self.requests if is_open else ():
            overdue = x.skipped >= self.config.adapter_patience and not x.remote
            if x.state == "waiting" and (x.was_remote or overdue):
                break
            remote += [x] * (x in waiting and x.remote)
        through, stopped_by = self.admit(remote, said)
        is_open &= stopped_by != "adapters"
        local, _ = self.admit([x for x in waiting if not x.remote and is_open], said)
        active = sum(self.pages(x.prompt) for x in self.requests if x.state == "in_transfer")
        passed, blocked = gate(self.gates.budget, active, [self.pages(x.prompt) for x in through])
        for x in through[:passed]:
            x.state, x.pages, said[x.row] = (
                "in_transfer",
                self.pages(x.prompt - 1),
                ("in_transfer", []),
            )
        for x in through[passed:]:
            x.state, said[x.row] = "waiting", ("deferred", ["transfers"])
        for x in local:
            x.state, said[x.row] = "running", ("started", [])

        running = [x for x in self.requests if x.state == "running"]
        for x in running:
            said.setdefault(x.row, ("continued", []))
            x.pages = self.pages(x.prompt + x.generated)
            x.generated += 1
            if x.prompt + x.generated == x.limit:
                self.remove(x)
        return {x.row for x in running}, blocked, said

    def remove(self, x):
        x.state = "gone"
        self.requests.remove(x)
