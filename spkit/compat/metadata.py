"""vllm-ascend's padding metadata."""

from torch import Tensor

from spkit.compat.context import current
from spkit.layout.padding import Padding
from spkit.ops.collectives import all_gather, reduce_scatter
from spkit.ops.groups import current_device, rank_and_size


class MetadataForPadding:
    """One step's padding, on the group of the context in which it is made. `for_tokens` is the easy way to one.

    With no arguments it is inactive, and knows no length.

    Attributes:
        lengths_sum_unpadding: The step's real tokens, S.
        lengths_sum_padding: S rounded up to a multiple of P.
        pad_size: The pad rows, which come last.
        padding_flag: Whether there are any.
        not_dummy_and_is_prefill: Whether it is active, so that the model should shard this step.
        slice_size: The rows of each rank's shard.
        tp_size, tp_rank_in_group: P, and this rank.
        mc2_mask: [lengths_sum_padding], True on real tokens. It keeps pad rows out of the experts' dispatch.
    """

    def __init__(
        self,
        padding_flag: bool = False,
        lengths_sum_padding: int = 0,
        lengths_sum_unpadding: int = 0,
        pad_size: int = 0,
        not_dummy_and_is_prefill: bool = False,
    ) -> None:
        self.padding_flag, self.pad_size = padding_flag, pad_size
        self.lengths_sum_padding, self.lengths_sum_unpadding = lengths_sum_padding, lengths_sum_unpadding
        self.not_dummy_and_is_prefill = not_dummy_and_is_prefill
        self._group = current().group
        self.tp_rank_in_group, self.tp_size = rank_and_size(self._group)

        knows_length = lengths_sum_unpadding or not_dummy_and_is_prefill
        self._padding = padding = Padding(lengths_sum_unpadding, self.tp_size) if knows_length else None
        given = (bool(padding_flag), lengths_sum_padding, pad_size)
        implied = (padding.pad_len > 0, padding.padded_len, padding.pad_len) if padding else (False, 0, 0)
        if given != implied:
            raise ValueError(
                f"{lengths_sum_unpadding} tokens on {self.tp_size} ranks make (padding_flag, lengths_sum_padding, "
                f"pad_size) {implied}, not {given}. MetadataForPadding.for_tokens works them out."
            )
        self.slice_size = padding.shard_len if padding else 0
        real = ~padding.is_padding() if padding else Tensor().bool()
        self.mc2_mask = real.to(current_device())  # True on real tokens

    @classmethod
    def for_tokens(cls, num_tokens: int) -> "MetadataForPadding":
        """Active metadata for a step of so many tokens."""
        padding = Padding(num_tokens, rank_and_size(current().group)[1])
        return cls(padding.pad_len > 0, padding.padded_len, padding.seq_len, padding.pad_len, True)

    def padding_aligned_reduce_scatter(self, data: Tensor) -> Tensor:
        """[seq, ...] -> [seq/P, ...]: pad, sum over the ranks, and keep this rank's rows."""
        if self._padding:
            self._padding.require_full(data.size(0))
        elif data.size(0) % self.tp_size:
            raise ValueError(
                f"Inactive metadata does not pad, and {self.tp_size} ranks do not divide {data.size(0)} rows. "
                "Use active metadata, or an all-reduce."
            )
        return reduce_scatter(data, group=self._group)

    def allgather_unpadding_aligned(self, padded_data: Tensor) -> Tensor:
        """[seq/P, ...] -> [seq, ...]: join the shards and drop the pad rows."""
        rows = self.lengths_sum_unpadding or padded_data.size(0) * self.tp_size
        return all_gather(padded_data, rows, group=self._group)

    def padding_slice(self, data: Tensor) -> Tensor:
        """[seq, ...] -> [seq/P, ...]: pad, and keep this rank's rows."""
        if not self._padding:
            raise ValueError(
                "Inactive metadata knows no length, so its slice would have no rows. Check not_dummy_and_is_prefill "
                "first: it is true only in a prefill with sequence parallelism enabled."
            )
        return self._padding.shard(data, self.tp_rank_in_group)

    def padding_aligned_scatter(self, data: Tensor) -> Tensor:
        """The same, but that inactive metadata cuts uneven pieces."""
        return self.padding_slice(data) if self._padding else data.tensor_split(self.tp_size)[self.tp_rank_in_group]


def init_metadata_for_sp(input_ids: Tensor, enable_sequence_parallelism: bool) -> MetadataForPadding:
    """Active metadata where SP is enabled and the context's step is a prefill, and the inactive default otherwise."""
    step = current().attn_metadata
    is_prefill = getattr(step, "is_only_prefill", False) or (getattr(step, "num_prefills", 0) or 0) > 0
    if not (enable_sequence_parallelism and is_prefill):
        return MetadataForPadding()
    metadata = MetadataForPadding.for_tokens(input_ids.shape[0])
    if input_ids.device.type != "cpu":
        metadata.mc2_mask = metadata.mc2_mask.to(input_ids.device)
    return metadata
