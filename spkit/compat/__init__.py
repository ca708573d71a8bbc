"""The names of vLLM, vllm-ascend and xtuner, over spkit's core. docs/porting.md lists where they differ."""

import spkit.ops  # noqa: F401  (first, since it explains why torch may fail to load)
from spkit.ascend.shims_310p import NullHandle
from spkit.compat.adaptation import ParallelConfig, communication_adaptation_310p, is_310p
from spkit.compat.context import forward_context
from spkit.compat.flashcomm import maybe_all_gather_and_maybe_unpad, maybe_chunk_residual, maybe_pad_and_reduce
from spkit.compat.helpers import sp_all_gather, sp_padding_mask, sp_reduce_scatter, sp_shard
from spkit.compat.metadata import MetadataForPadding, init_metadata_for_sp
from spkit.compat.xtuner import (
    post_process_for_sequence_parallel_attn,
    pre_process_for_sequence_parallel_attn,
    sequence_parallel_wrapper,
)

__all__ = [
    "MetadataForPadding",
    "NullHandle",
    "ParallelConfig",
    "communication_adaptation_310p",
    "forward_context",
    "init_metadata_for_sp",
    "is_310p",
    "maybe_all_gather_and_maybe_unpad",
    "maybe_chunk_residual",
    "maybe_pad_and_reduce",
    "post_process_for_sequence_parallel_attn",
    "pre_process_for_sequence_parallel_attn",
    "sequence_parallel_wrapper",
    "sp_all_gather",
    "sp_padding_mask",
    "sp_reduce_scatter",
    "sp_shard",
]
