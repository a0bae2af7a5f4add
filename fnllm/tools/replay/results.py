"""What a replay found."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fnllm.runtime.shadow_runner import ShadowReport
from fnllm.validation import JsonObject


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """The first thing that came out otherwise.

    Attributes:
      step: Of a decision, or None for a token.
      request_id: None if the decision is about the whole step.
      position: Of a token or a score in its request's output, or None for a decision.
      recorded: The values that differ, by their columns' names, as the trace has them,
      replayed: and as they are now.
    """

    step: int | None = None
    request_id: str | None = None
    index: int = 0
    position: int | None = None
    recorded: Mapping[str, Any]
    replayed: Mapping[str, Any]

    def __str__(self) -> str:
        places = {"step": self.step, "request": self.request_id, "choice": self.index or None}
        places["position"] = self.position
        where = ", ".join(f"{name} {x!r}" for name, x in places.items() if x is not None)
        was, now = (
            ", ".join(f"{name} {x}" for name, x in values.items())
            for values in (self.recorded, self.replayed)
        )
        return f"First difference at {where}:\n  recorded: {was}\n  replayed: {now}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay:
    """The counts are of what was found equal.

    Attributes:
      tokens: With their logprobs, and scores. None unless the model was run.
      shadow: None unless one was asked for and the replay reached the end.
      closed: False if the run was killed or is still going on, so that its end is missing.
      notes: How this machine differs from the one that recorded.
    """

    steps: int
    decisions: int
    tokens: int | None = None
    difference: Difference | None = None
    shadow: ShadowReport | None = None
    closed: bool = True
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.difference is None

    def to_dict(self) -> JsonObject:
        shadow = self.shadow and self.shadow.to_dict()
        return {"ok": self.ok} | dataclasses.asdict(self) | {"shadow": shadow}

    def __str__(self) -> str:
        counts = f"{self.steps:,} steps, {self.decisions:,} decisions"
        counts += "" if self.tokens is None else f", {self.tokens:,} tokens with their logprobs"
        if self.difference:
            return "\n".join([str(self.difference), f"Equal before that: {counts}.", *self.notes])
        lines = [f"No difference in {counts}."]
        if not self.closed:
            lines.append("The trace lacks its end: the run was killed, or is still going on.")
        return "\n".join([*lines, str(self.shadow)] if self.shadow else lines)
