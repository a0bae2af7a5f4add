"""Which weights the persistent kernel multiplies. Asking does not import Mosaic."""

from fnllm_kernels.quantized import Encoding, Quantized

# Each array of weights, scales or zero points takes 128 bytes of a launch's 32 KiB of parameters.
MAX_ARRAYS = 240
STRIP_ROWS, STRIP_BYTES = 64, 128  # Of quantised codes, as they are copied.


def strip_depth(weight: Quantized) -> int:
    """The inputs of a strip."""
    return 8 * STRIP_BYTES // weight.encoding.bits


def takes(weight: Quantized, parts: int = 1) -> bool:
    """Whether the outputs are whole strips, and the groups line up with the strips."""
    (rows, inputs), depth, group = weight.shape[-2:], strip_depth(weight), weight.group
    is_aligned = group == inputs or depth % group == 0 or group % depth == 0
    return weight.encoding is not Encoding.FP8 and rows % (parts * STRIP_ROWS) == 0 and is_aligned
