"""Sequence parallelism for a transformers model, through its attention registry. Needs the `hf` extra.

with hf.parallelize(model):
    batch = hf.shard_batch(input_ids, attention_mask)
    loss = batch.loss(model(**batch.inputs).logits)
    loss.backward()
    hf.sum_gradients(model)
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if not find_spec("transformers"):
    raise ImportError('spkit.hf needs transformers. In a clone of spkit, run `pip install ".[hf]"`.')

from spkit.hf.batch import Batch, shard_batch
from spkit.hf.gradients import sum_gradients
from spkit.hf.model import Parallelized, parallelize

if TYPE_CHECKING:
    from spkit.checks.hf_model import check

__all__ = ["Batch", "Parallelized", "check", "parallelize", "shard_batch", "sum_gradients"]


def __getattr__(name: str) -> Any:
    """`check` loads on first use, since it is built on the checks, which a training job does not need."""
    if name != "check":
        raise AttributeError(f"module 'spkit.hf' has no attribute {name!r}")
    from spkit.checks.hf_model import check

    return check
