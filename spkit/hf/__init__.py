"""Sequence parallelism for a transformers model, through its attention registry. Needs the `hf` extra.

with hf.parallelize(model):
    batch = hf.shard_batch(input_ids, attention_mask)
    loss = batch.loss(model(**batch.inputs).logits)
    loss.backward()
    hf.sum_gradients(model)
"""

from importlib.util import find_spec

if not find_spec("transformers"):
    raise ImportError('spkit.hf needs transformers. In a clone of spkit, run `pip install ".[hf]"`.')

from spkit.hf.batch import Batch, shard_batch, sum_gradients
from spkit.hf.model import Parallelized, parallelize

__all__ = ["Batch", "Parallelized", "parallelize", "shard_batch", "sum_gradients"]
