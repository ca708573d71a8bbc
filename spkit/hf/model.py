"""Swapping a transformers model's attention for spkit's, and refusing what that would get wrong."""

import re
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from spkit.hf.batch import Layout, NotParallelized, StandIn
from spkit.layout.cost import STRATEGIES
from spkit.layout.errors import Unsupported, one_of
from spkit.ops.attention import attention

_NAME, _PROBE = "spkit", "spkit_probe"
_REFUSED_SETTINGS = {
    "attn_logit_softcapping": "attention soft-capping",
    "attention_chunk_size": "chunked attention",
    "attn_temperature_tuning": "attention temperature tuning, which would count positions within each shard",
    "is_encoder_decoder": "cross-attention",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi position bias",
    "output_router_logits": "the router's balancing loss, which is taken over a shard's tokens only",
}
_REFUSED_IN_ATTENTION = {
    "softcap": "attention soft-capping",
    "s_aux": "attention sinks",
    "position_bias": "position bias",
}
_REFUSED_IN_FORWARD = {
    "past_key_values": "generation with a KV cache",
    "use_cache": "generation with a KV cache",
    "labels": "labels passed to the model, which would shift them within each shard. Use batch.loss(logits)",
    "attention_mask": "an attention_mask passed to the model. Pass it to shard_batch",
    "output_attentions": "output_attentions",
    "output_router_logits": _REFUSED_SETTINGS["output_router_logits"],
    "logits_to_keep": "logits_to_keep, which would count within each shard",
}


def _refuse(what: str) -> NoReturn:
    raise Unsupported(f"spkit.hf does not support {what}.")


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, int) and not value)


def _describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> StandIn:
    if use_vmap:
        _refuse("a model's own mask function")
    return StandIn(local_size)


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, seq/P, dim] -> [batch, seq/P, heads, dim]"""
    if "spkit_options" not in kwargs:
        _refuse("calling a part of the model alone, other than its base_model, or another model with the same config")
    layout, options = kwargs["spkit_layout"], kwargs["spkit_options"]
    if dropout:
        _refuse(f"attention dropout, here {dropout}. Set it to 0 in the config, or call model.eval()")
    causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    window = mask.window if isinstance(mask, StandIn) else None
    if window and layout.has_holes:
        _refuse("a sliding window over a row whose attention_mask has gaps")
    out = attention(
        *(x.transpose(1, 2).to(v.dtype) for x in (q, k, v)),  # under autocast, rotary embeddings leave q and k wider
        seq_len=layout.padding.seq_len,
        group=layout.group,
        order=layout.padding.order,
        cu_seqlens=layout.cu_seqlens,
        causal=causal,
        scale=scaling,
        window=window and window + (not causal),  # transformers' two-sided window includes its bound
        **options,
    )
    return out, None


def _attend_to_self(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    """For the probe: mixes no tokens, yet depends on q and k, and so on the positions in them."""
    if "spkit_layout" not in kwargs:
        _refuse(f"{type(module).__name__}, which is not handed the keywords of the model's forward")
    if not isinstance(mask, StandIn | None):
        _refuse(f"the mask that {type(module).__name__} builds for itself")
    for name, what in _REFUSED_IN_ATTENTION.items():
        if kwargs.get(name) is not None:
            _refuse(what)
    kwargs["spkit_layout"].append(module)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    return (v + (q + k).tanh().mean(-1, keepdim=True)).to(v.dtype).transpose(1, 2).contiguous(), None


for _name, _function in ((_NAME, _attend), (_PROBE, _attend_to_self)):
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, _describe_mask)


class Parallelized:
    """Undoes `parallelize`, by `undo()` or at the end of a `with` block."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self._model, self._options, self._before = model, options, model.config._attn_implementation
        # Not hooks, which a direct call of `forward` skips. The base model is called alone for a loss in chunks.
        self._forwards = {module: vars(module).get("forward") for module in (model, model.base_model)}
        for module in self._forwards:
            module.forward = update_wrapper(partial(self._forward, module.forward), module.forward)
        model.set_attn_implementation(_NAME)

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
        for name, what in _REFUSED_IN_FORWARD.items():
            if _is_set(kwargs.get(name)):
                _refuse(what)
        if not isinstance(kwargs.get("spkit_layout"), Layout) or args:
            raise ValueError("A parallelized model takes a shard: model(**spkit.hf.shard_batch(input_ids).inputs).")
        output = forward(**kwargs | {"spkit_options": self._options, "return_dict": True})
        if "pooler_output" in output:  # a pooler reads a row's first token, which on a shard is just some token
            return type(output)(**{name: value for name, value in output.items() if name != "pooler_output"})
        return output


def parallelize(model: Any, *, strategy: str = "ulysses", head_ranks: int | None = None) -> Parallelized:
    """Make `model` sequence-parallel, in place. From then on it takes the `inputs` of `shard_batch`."""
    one_of("strategy", strategy, STRATEGIES)
    if not hasattr(model, "set_attn_implementation"):
        raise ValueError(f"parallelize takes a transformers model, not a {type(model).__name__}. Unwrap it first.")
    if model.config._attn_implementation == _NAME:
        raise ValueError("This model, or one that shares its config, is parallelized already. Undo that first.")
    _refuse_by_config(model)
    _refuse_by_probe(model)
    return Parallelized(model, {"strategy": strategy, "head_ranks": head_ranks})


def _refuse_by_config(model: Any) -> None:
    config, name = model.config.get_text_config(), type(model).__name__
    for setting, what in _REFUSED_SETTINGS.items():
        if _is_set(getattr(config, setting, None)) or _is_set(getattr(model.config, setting, None)):
            _refuse(f"{what} ({setting} in {name}'s config)")
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        _refuse(f"layers that mix tokens outside attention, such as {name}'s {', '.join(sorted(other))}")
    if rope := re.search("dynamic|longrope", str(getattr(config, "rope_parameters", ""))):
        _refuse(f"{rope[0]} rotary scaling, which would go by each shard's last position")
    if re.search("For(SequenceClassification|MultipleChoice|NextSentence|PreTraining)", name):
        _refuse(
            f"{name}, whose head mixes tokens outside attention. Parallelize its base model, and pool batch.gather()"
        )
    if not hasattr(config, "vocab_size"):
        _refuse(f"{name}, which does not take token ids")
    if not model._can_set_attn_implementation():
        _refuse(f"{name}: it mixes tokens outside attention, or does not use transformers' attention registry")


def _refuse_by_probe(model: Any) -> None:
    """With attention switched off, the second half of a sequence must not need the first, given its positions."""
    name, before, modes = (
        type(model).__name__,
        model.config._attn_implementation,
        {m: m.training for m in model.modules()},
    )
    positions = torch.arange(8, device=model.device)[None]
    tokens = (positions * 7 + 5) % model.get_input_embeddings().num_embeddings
    reached: list[Any] = []

    def run(tokens: Tensor, **inputs: Tensor) -> Tensor:
        with torch.no_grad():
            return model(input_ids=tokens, use_cache=False, spkit_layout=reached, **inputs)[0].float()

    model.eval().set_attn_implementation(_PROBE)
    try:
        whole = run(tokens, position_ids=positions)
        half, unnumbered = run(tokens[:, 4:], position_ids=positions[:, 4:]), run(tokens)
    except NotParallelized:
        _refuse(f"{name}, which uses its attention mask outside the attention registry")
    except (AttributeError, TypeError) as error:
        _refuse(f"{name}, which does not run through the attention registry alone ({error})")
    finally:
        model.set_attn_implementation(before)
        for module, training in modes.items():
            module.training = training
    limit = torch.finfo(model.dtype).eps ** 0.5 * whole.abs().max()
    if not reached or half.shape != whole[:, 4:].shape or (half - whole[:, 4:]).abs().max() > limit:
        _refuse(f"{name}: it has layers that mix tokens outside attention, or it ignores position_ids")
    if (unnumbered - whole).abs().max() > limit:
        _refuse(f"{name}: it does not number its positions from 0")
