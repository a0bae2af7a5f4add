"""What lies between the QKV product and attention: QK norm, RoPE and the write to the arena."""

from jaxtyping import Array, Float, Float32, Int32

from fnllm_kernels.dispatch import NATIVE, PALLAS, PERSISTENT, PORTABLE_OR_XLA, Backend, Kernel
from fnllm_kernels.paging import Arena
from fnllm_kernels.rotary.differentiable import rotate
from fnllm_kernels.rotary.portable import rotate_latent

__all__ = ["rotate", "rotate_and_store", "rotate_and_store_latent", "rotate_latent"]

KERNEL = Kernel(
    __name__,
    {
        Backend.PORTABLE: PORTABLE_OR_XLA,
        Backend.XLA: PORTABLE_OR_XLA,
        Backend.NATIVE: NATIVE,
        Backend.PALLAS: PALLAS,
        Backend.PERSISTENT: PERSISTENT,
    },
)


def rotate_and_store(
    qkv: Float[Array, "tokens heads+2*kv_heads+spare_heads head_dim"],
    qk_scale: Float[Array, "2 head_dim"] | None,
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    arena: Arena,
    layer: Int32[Array, ""],
    sheet: Int32[Array, " tokens"],
    offset: Int32[Array, " tokens"],
    *,
    eps: float,
    scale_offset: float = 0.0,
    spare_heads: int = 0,
    norm_values: bool = False,
    live: Int32[Array, ""],
    backend: Backend,
) -> tuple[Float[Array, "tokens heads head_dim"], Arena]:
    """Returns the queries, and the arena with keys and values at `[sheet + layer, :, :, offset]`.

    Queries and keys are RMS-normed per head if `qk_scale` is given, to which `scale_offset` is
    added in float32. Then element `i < pairs` is rotated with element `i + pairs`, and the rest of
    the head is left as it is. With `norm_values`, each head of the values is RMS-normed with no
    scale. The `spare_heads` after the values are ignored. Rows from `live` on store nothing; their
    queries are unspecified. In an FP8 arena, what is too large becomes ±448.
    """
    args = qkv, qk_scale, cos_sin, arena, layer, sheet, offset, live
    options = {"eps": eps, "scale_offset": scale_offset, "spare_heads": spare_heads}
    return KERNEL.get("rotate_and_store", backend)(*args, **options, norm_values=norm_values)


def rotate_and_store_latent(
    q: Float[Array, "tokens heads query_dim"],
    projected: Float[Array, "tokens columns"],
    scale: Float[Array, " rank"],
    cos_sin: Float32[Array, "tokens 2 pairs"] | None,
    arena: Arena,
    layer: Int32[Array, ""],
    sheet: Int32[Array, " tokens"],
    offset: Int32[Array, " tokens"],
    *,
    eps: float,
    live: Int32[Array, ""],
    backend: Backend,
) -> tuple[Float[Array, "tokens heads rotary_dim"], Arena]:
    """The same for a latent cache. `projected` ends in a token's latent and its rotary key.

    The latent is RMS-normed and the key rotated, and they are stored end to end. The queries end in
    parts as long as the key, which are rotated and returned.
    """
    if arena.shape[1:3] != (1, 1) or not len(scale) < arena.shape[-1] <= projected.shape[1]:
        raise ValueError(f"An arena of shape {arena.shape} holds no latent of {len(scale)}.")
    args = q, projected, scale, cos_sin, arena, layer, sheet, offset, live
    return KERNEL.get("rotate_and_store_latent", backend)(*args, eps=eps)
