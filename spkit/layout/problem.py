"""One attention call, described without its tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd

from spkit.errors import MAX_SEQ_LEN, MAX_WORLD_SIZE, Unsupported, one_of, whole
from spkit.layout.chips import Chip, dtype_name, find_chip, first_supported
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout, find_layout
from spkit.models import Geometry, find_model
from spkit.text.values import word

FLOATS = ("float64", "float32", "float16", "bfloat16")
_SPELLINGS = {
    **dict.fromkeys(("float64", "fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("float32", "fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}


def float_dtype(dtype: object, name: str = "dtype") -> str:
    """One of `FLOATS`, from a torch dtype or any of its usual names."""
    return _SPELLINGS[one_of(name, dtype_name(word(dtype)), _SPELLINGS)]


@dataclass(frozen=True)
class Problem:
    geometry: Geometry
    padding: Layout
    mask: Mask
    dtype: str
    batch: int
    chip: Chip | None
    latent: bool = False  # the values are the first channels of k, as in MLA, and do not travel again

    @classmethod
    def of(
        cls,
        model: str | Geometry,
        seq_len: int,
        world_size: int,
        *,
        dtype: object = "float32",
        batch: int = 1,
        causal: bool = False,
        cu_seqlens: Iterable[int] | None = None,
        window: int | None = None,
        order: str | Layout = "contiguous",
        chip: str | Chip | None = None,
        latent: bool = False,
    ) -> "Problem":
        geometry, seq_len = find_model(model), whole("seq_len", seq_len)
        for name, size, most in (("seq_len", seq_len, MAX_SEQ_LEN), ("world_size", world_size, MAX_WORLD_SIZE)):
            if whole(name, size) > most:
                raise ValueError(f"{name} is {size:,}, which is past the limit of {most:,}.")
        if latent:
            require_latent(geometry.head_dim, geometry.v_dim)
        mask = Mask.of(seq_len, causal, cu_seqlens, window)
        return cls(
            geometry,
            find_layout(order, seq_len, whole("world_size", world_size), mask),
            mask,
            float_dtype(dtype),
            whole("batch", batch),
            find_chip(chip) if chip else None,
            bool(latent),
        )

    @property
    def kv_channels(self) -> int:
        """Of K and V together, for one token and head, as they travel."""
        return self.geometry.head_dim if self.latent else self.geometry.head_dim + self.geometry.v_dim

    @property
    def by_gather(self) -> bool:
        """Whether all-gathers must stand in for all-to-alls. Where the chip has neither, an error."""
        options = ("all_to_all", "all_gather")
        return first_supported(self.chip, options, self.dtype, self.padding.world_size) == "all_gather"


def require_latent(head_dim: int, v_dim: int) -> None:
    if whole("v_dim", v_dim) > head_dim:
        raise ValueError(f"v_dim is {v_dim}, but the values are k's first channels, and k has only {head_dim}.")


def inner_size(heads: int, world_size: int, *head_dims: int) -> int:
    """How many neighbouring ranks compute the same heads in inner SP. They cut each head's channels that many ways."""
    size = world_size // gcd(heads, world_size)
    for head_dim in head_dims:
        if head_dim % size:
            raise Unsupported(
                f"Inner SP would cut each of {heads} heads {size} ways on {world_size} ranks, and {size} does not "
                f'divide the head size, {head_dim}. spkit.attention with strategy="ulysses" runs on any geometry.'
            )
    return size
