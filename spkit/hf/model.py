"""Making a transformers model take shards, and undoing that."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor

from spkit.errors import Unsupported, one_of
from spkit.hf.batch import Packing, by_column
from spkit.hf.gradients import SHARDED_MODELS
from spkit.hf.probe import Traits, probe
from spkit.hf.registry import (
    NAME,
    OF_FORWARD,
    StandIn,
    refuse,
    refuse_by_config,
    refuse_unknown,
    warn_of_a_custom_attention,
)
from spkit.layout.cost import STRATEGIES
from spkit.ops.groups import rank_and_size
from spkit.ops.random_numbers import seeded_random_numbers


class Parallelized:
    """Undoes `parallelize`, by `undo()` or at the end of a `with` block."""

    def __init__(self, model: Any, traits: Traits, options: dict[str, Any]) -> None:
        self._model, self.traits, self._options = model, traits, options
        self._before = model.config._attn_implementation
        # Not hooks, which a direct call of `forward` skips. The base model is called alone for a loss in chunks.
        self._forwards = {module: vars(module).get("forward") for module in (model, model.base_model)}
        for module in self._forwards:
            module.forward = update_wrapper(partial(self._forward, module.forward), module.forward)
        model.set_attn_implementation(NAME)
        SHARDED_MODELS.add(model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        SHARDED_MODELS.add(self._model)  # a copy of a parallelized model is one too

    def undo(self) -> None:
        if self._forwards:
            self._model.set_attn_implementation(self._before)
        while self._forwards:
            module, forward = self._forwards.popitem()
            del module.forward
            if forward:
                module.forward = forward

    def __enter__(self) -> "Parallelized":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "spkit_options" in kwargs:  # the base model, called by its head
            return forward(*args, **kwargs)
        if isinstance(kwargs.get("attention_mask"), StandIn):
            del kwargs["attention_mask"]
        refuse_unknown(kwargs, OF_FORWARD, "the model")
        packing = kwargs.get("spkit_layout")
        if not isinstance(packing, Packing) or args:
            raise ValueError("A parallelized model takes a shard: model(**spkit.hf.shard_batch(input_ids).inputs).")
        if kwargs.get("position_ids") is None:
            refuse("a shard without its position_ids, which the model would number from its own first row")
        self._refuse_by_traits(packing, has_token_types=kwargs.get("token_type_ids") is not None)
        if not packing.has_positions and self.traits.numbering is not by_column:
            kwargs["position_ids"] = _renumbered(kwargs["position_ids"], packing, self.traits)

        has_dropout = self.traits.has_dropout and any(module.training for module in self._model.modules())
        with _own_random_numbers(self._model.device, packing) if has_dropout else nullcontext():
            output = forward(**kwargs | {"spkit_options": self._options, "return_dict": True})
        if "pooler_output" in output:  # a pooler reads a row's first token, which on a shard is just some token
            output = type(output)(**{name: value for name, value in output.items() if name != "pooler_output"})
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    def _refuse_by_traits(self, packing: Packing, has_token_types: bool) -> None:
        """By the whole batch, never by this shard, so that all ranks refuse together."""
        traits = self.traits
        if traits.has_window and packing.has_holes:
            refuse("a sliding window over a row whose attention_mask has gaps")
        if self._model.training and traits.training_refusal:
            raise Unsupported(f"{traits.training_refusal} That is in training mode only.")
        if has_token_types and traits.token_types_refusal:
            raise Unsupported(f"{traits.token_types_refusal} That is with token_type_ids only.")
        if has_token_types and traits.mixed_types_refusal and not packing.has_only_type_0:
            raise Unsupported(f"{traits.mixed_types_refusal} That is with token_type_ids other than 0 only.")


@contextmanager
def _own_random_numbers(device: torch.device, packing: Packing) -> Iterator[None]:
    """Ranks that were seeded alike would drop the same entries of every shard. After the block they are alike again."""
    rank, ranks = rank_and_size(packing.group)
    if ranks == 1:
        yield
        return
    seed = int(torch.randint(2**31, (), device="cpu")) + rank
    with seeded_random_numbers(seed, device):
        yield


def _renumbered(given: Tensor, packing: Packing, traits: Traits) -> Tensor:
    """`shard_batch` does not know the model, and numbers by column. Positions that were edited since then stay."""
    ids, real = packing.input_ids, packing.real
    own, columns = (packing.shard(x).to(given.device) for x in (traits.positions(ids, real), by_column(ids, real, 0)))
    return own if given.equal(columns) else given


def parallelize(
    model: Any,
    *,
    strategy: str = "ulysses",
    head_ranks: int | None = None,
    key_ranks: int | None = None,
    memory_limit: int | None = None,
) -> Parallelized:
    """Make `model` sequence-parallel, in place. From then on it takes the `inputs` of `shard_batch`.

    The options are those of `spkit.attention`. A model that would be wrong raises `spkit.Unsupported`.
    """
    one_of("strategy", strategy, STRATEGIES)
    if not hasattr(model, "set_attn_implementation"):
        raise ValueError(f"spkit.hf takes a transformers model, not a {type(model).__name__}. Unwrap it first.")
    if model.config._attn_implementation == NAME:
        raise ValueError("This model, or one that shares its config, is parallelized already. Undo that first.")
    refuse_by_config(model)
    warn_of_a_custom_attention(model)
    options = {"strategy": strategy, "head_ranks": head_ranks, "key_ranks": key_ranks, "memory_limit": memory_limit}
    return Parallelized(model, probe(model), options)
