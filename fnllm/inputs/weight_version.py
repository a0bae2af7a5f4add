"""Which weights a request runs with."""

from typing import NamedTuple, Self

from fnllm.validation import integer

check_number = integer(0, 2**53)  # What any reader of JSON holds exactly.


class WeightVersion(NamedTuple):
    """Of two versions the greater is the later, whatever numbers the caller gave them."""

    updates: int = 0  # How many the engine had had by then, of the model or of any adapter.
    number: int = 0

    def next(self, number: int | None) -> Self:
        number = self.number + 1 if number is None else number
        return self._replace(updates=self.updates + 1, number=check_number("version", number))
