"""The arguments that every kind of attention takes, checked before any communication."""

from torch import Tensor

from spkit.layout.chips import dtype_name
from spkit.layout.problem import require_latent
from spkit.models.layers import require_groups_of_heads


def require_shards(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[:2] == k.shape[:2]
        and k.shape[:3] == v.shape[:3]
        and q.size(3) == k.size(3)
        and q.numel()
        and k.numel()
    ):
        raise ValueError(
            "q, k and v must be [batch, seq/P, H, d], [batch, seq/P, K, d] and [batch, seq/P, K, dv], none of them "
            f"empty, not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )
    require_groups_of_heads(q.size(2), k.size(2))
    require_alike("q, k and v", q, k, v)


def require_alike(names: str, *tensors: Tensor) -> None:
    first = tensors[0]
    if any(x.dtype != first.dtype or x.device != first.device for x in tensors):
        found = ", ".join(f"{dtype_name(x.dtype)} on {x.device}" for x in tensors)
        raise ValueError(f"{names} must share a dtype and a device, but are {found}.")


def keys_and_values(k: Tensor, v: Tensor | None, v_dim: int | None) -> tuple[list[Tensor], int]:
    """The tensors that travel, and the values' channels."""
    if v is not None and v_dim is not None:
        raise ValueError(f"v_dim={v_dim} says that the values are k's first channels, so pass None for v.")
    if v is not None:
        return [k, v], v.size(-1)
    if v_dim is None:
        raise ValueError("v is None, so say by v_dim how many of k's first channels are the values.")
    require_latent(k.size(-1), v_dim)
    return [k], v_dim


def with_positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """Fused kernels multiply a mask's -inf by the scale, so one that is not positive goes into q."""
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale is a number, and gets no gradient. Multiply q by a learned one, and pass scale=1.")
    scale = q.size(3) ** -0.5 if scale is None else float(scale)
    return (q, scale) if scale > 0 else (q * scale, 1.0)
