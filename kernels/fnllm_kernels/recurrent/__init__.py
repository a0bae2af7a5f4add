"""Recurrent layers, token by token, for prefill, decode and replay in one ragged batch."""

from jaxtyping import Array, Float, Int32, PyTree

from fnllm_kernels.dispatch import NATIVE, PALLAS, PORTABLE, XLA, Backend, Kernel
from fnllm_kernels.paging import Arena
from fnllm_kernels.recurrent.chunked import chunked_recurrence
from fnllm_kernels.recurrent.spec import Recurrence, RecurrentRuns, Rule, Weights
from fnllm_kernels.recurrent.state_layout import state_sheets

__all__ = [
    "Recurrence",
    "RecurrentRuns",
    "Rule",
    "chunked_recurrence",
    "plan_recurrence",
    "recur",
    "state_sheets",
]

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE,
        Backend.XLA: XLA,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PALLAS,
    },
)


def plan_recurrence(runs: RecurrentRuns, *, tokens: int, backend: Backend) -> PyTree:
    """Lists a step's work, once for all layers."""
    return KERNEL.get("plan", backend)(runs, tokens)


def recur(
    spec: Recurrence,
    x: Float[Array, "tokens columns"],
    weights: Weights,
    arena: Arena,
    place: Int32[Array, ""],
    plan: PyTree,
    *,
    max_drafts: int,
    backend: Backend,
) -> tuple[Float[Array, "tokens heads*value_dim"], Arena]:
    """Runs the convolution, the gates and the recurrence, on the states at `sheet + place`.

    A token's output and the stored state have the same bits however the sequence is cut into runs,
    and whether the token is kept at once or replayed. Rows past the last run are unspecified. A
    run with no inputs touches nothing.

    Args:
        spec: The layer's rule and sizes.
        x: The input projection's output. Columns past `spec.inputs` are ignored.
        weights: "conv" [conv_width, conv_channels] with the oldest tap first, perhaps "conv_bias",
            "log_rate" [heads], "step_bias" [decay_channels] and, for Mamba-2, "skip" [heads].
        arena: Holds the states, in a format of the backend's own.
        place: Where this layer's `state_sheets` begin in a state page.
        plan: From `plan_recurrence`.
        max_drafts: The most inputs that a run replays, or leaves out of the stored state.
        backend: Which version runs.
    """
    _check(spec, x, weights)
    return KERNEL.get("recur", backend)(spec, x, weights, arena, place, plan, max_drafts=max_drafts)


def _check(spec: Recurrence, x: Array, weights: Weights) -> None:
    if spec.heads % spec.groups:
        raise ValueError(f"{spec.heads} heads do not divide into {spec.groups} groups.")
    if x.shape[1] < spec.inputs:
        raise ValueError(f"The recurrence needs {spec.inputs} columns, not {x.shape[1]}.")
    expected = {
        "conv": (spec.conv_width, spec.conv_channels),
        "log_rate": (spec.heads,),
        "step_bias": (spec.decay_channels,),
    }
    if "conv_bias" in weights:
        expected["conv_bias"] = (spec.conv_channels,)
    if spec.rule is Rule.MAMBA2:
        expected["skip"] = (spec.heads,)
    shapes = {name: weights[name].shape for name in expected if name in weights}
    if shapes != expected:
        raise ValueError(f"The recurrence needs weights of shapes {expected}, not {shapes}.")
