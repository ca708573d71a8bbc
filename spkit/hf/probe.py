"""Finding out whether a model can be sharded, by running it on a few tokens with attention switched off."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from spkit.errors import Unsupported
from spkit.hf.batch import NUMBERINGS, Numbering
from spkit.hf.flow import Flow, Mixing
from spkit.hf.labels import TOKENS
from spkit.hf.registry import NotParallelized, describe_mask, mask_of, refuse
from spkit.ops.random_numbers import forked_random_numbers

_NAME = "spkit_probe"


class MixesTokens(Unsupported):
    layer = ""  # a name from named_modules


@dataclass(frozen=True)
class Traits:
    """What a model needs of a call. Each refusal is its words, or None where such a call is right."""

    numbering: Numbering | None  # None where it is none that spkit knows
    pad_id: int
    has_window: bool
    training_refusal: str | None
    token_types_refusal: str | None  # of any token_type_ids
    mixed_types_refusal: str | None  # of those that are not all 0
    has_dropout: bool = False  # it draws random numbers in training

    def positions(self, input_ids: Tensor, real: Tensor) -> Tensor:
        """Those that the model would make for a batch."""
        if not self.numbering:
            refuse("the way in which this model numbers its tokens. Pass position_ids with the batch")
        return self.numbering(input_ids, real, self.pad_id)


@dataclass
class _Seen:
    """What reached the attention calls of one forward pass."""

    queries_and_keys: list[Tensor] = field(default_factory=list)
    masks: list[Tensor] = field(default_factory=list)
    meant: list[tuple[bool, int | None]] = field(default_factory=list)  # for each mask, what spkit takes it for


def _attend_to_self(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Mixes no tokens, yet depends on the queries and keys, and so on the positions in them."""
    if "spkit_layout" not in kwargs:
        refuse(f"{type(module).__name__}, which is not handed the keywords of the model's forward")
    seen, meant = kwargs["spkit_layout"], mask_of(module, attention_mask, is_causal, kwargs)
    seen.queries_and_keys += [query, key]
    if attention_mask is not None:
        rows = torch.arange(query.size(2), device=query.device)
        seen.masks.append(attention_mask.allows(rows[:1], rows[:1], rows[:, None], rows))
        seen.meant.append(meant)
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    return (value + (query + key).tanh().mean(-1, keepdim=True)).to(value.dtype).transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attend_to_self)
AttentionMaskInterface.register(_NAME, describe_mask)


def probe(model: Any) -> Traits:
    """Raises `Unsupported` where no call would be right."""
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    positions = torch.arange(TOKENS, device=model.device)[None]
    ids = (positions * 7 + 5) % model.get_input_embeddings().weight.size(0)
    plain = {"input_ids": ids, "position_ids": positions}
    typed = plain | {"token_type_ids": torch.zeros_like(ids)}
    with _probing(model):
        has_window = any(window for _, window in _follow(model, plain).meant)
        _compare_with_halves(model, plain)
        numbering = _numbering(model, ids, pad_id)
        token_types = mixed_types = None
        if _takes_token_types(model):
            token_types = _refusal(lambda: _check_masks(model, _run(model, typed)[1]))
            mixed_types = _refusal(lambda: _follow(model, typed))
        before = _random_state(model.device)
        training = _refusal(lambda: _follow(model.train(), plain))
        has_dropout = not _random_state(model.device).equal(before)
    # Ranks must drop the same layers, which takes the same random numbers, and different entries, which takes others.
    rates = [name for name, value in model.config.to_dict().items() if "drop" in name and value]
    if layer_rates := [name for name in rates if "layerdrop" in name]:
        has_dropout = False
        if rates != layer_rates:
            training = training or f"spkit.hf does not support {layer_rates[0]} together with other dropout."
    if any(getattr(each, "scale_grad_by_freq", False) and each.weight.requires_grad for each in model.modules()):
        training = training or "spkit.hf does not support scale_grad_by_freq, which would count ids within one shard."
    return Traits(numbering, pad_id, has_window, training, token_types, mixed_types, has_dropout)


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextmanager
def _probing(model: Any) -> Iterator[None]:
    before, modes = model.config._attn_implementation, {module: module.training for module in model.modules()}
    model.eval().set_attn_implementation(_NAME)
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            forked_random_numbers(model.device),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        model.set_attn_implementation(before)
        for module, training in modes.items():
            module.training = training


def _run(model: Any, inputs: dict[str, Tensor]) -> tuple[Any, _Seen]:
    name, seen = type(model).__name__, _Seen()
    buffers = {key: x.clone() for key, x in model.named_buffers()}  # which a pass in training mode may update
    keywords = inputs | {"use_cache": False, "return_dict": True, "spkit_layout": seen}
    try:
        output = torch.func.functional_call(model, buffers, (), keywords)
    except Unsupported:
        raise
    except NotParallelized:
        refuse(f"{name}, which uses its attention mask outside the attention registry")
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        refuse(f"{name}, which does not run on token ids through the attention registry alone ({error})")
    if not seen.queries_and_keys:
        refuse(f"{name}: it has no layer that uses the attention registry, so it mixes tokens outside attention")
    return output, seen


def _refusal(step: Callable[[], object]) -> str | None:
    try:
        step()
    except Unsupported as refusal:
        return str(refusal)
    return None


def _takes_token_types(model: Any) -> bool:
    forwards = (module.forward for module in model.modules() if isinstance(module, PreTrainedModel))
    return any("token_type_ids" in inspect.signature(forward).parameters for forward in forwards)


def _follow(model: Any, inputs: dict[str, Tensor]) -> _Seen:
    """Each token's outputs must read that token alone, and the masks no token at all."""
    inputs = {name: x.clone() for name, x in inputs.items()}
    flow = Flow(*inputs.values())
    with flow.through(model):
        output, seen = _run(model, inputs)
    # A pooler's output is withheld while the model is parallelized.
    if mixing := flow.mixing([value for name, value in output.items() if name != "pooler_output"]):
        raise _mixes_tokens(model, mixing)
    if any(map(flow.reads_tokens, seen.masks)):
        refuse(f"{type(model).__name__}'s attention mask, which depends on the tokens or on their token_type_ids")
    _check_masks(model, seen)
    return seen


def _mixes_tokens(model: Any, mixing: Mixing, is_placed: bool = True) -> MixesTokens:
    name = type(model).__name__
    where = f"{name}'s {mixing.layer or 'own forward'}" if is_placed else f"some step in {name}"
    way_out = "" if mixing.layer else " If its head pools, parallelize its base model and pool batch.gather()."
    refusal = MixesTokens(
        f"spkit.hf does not support layers that mix tokens outside attention, such as {where}: {mixing.how}. On a "
        f"shard, that would miss the other ranks' tokens.{way_out}"
    )
    refusal.layer = mixing.layer
    return refusal


def _check_masks(model: Any, seen: _Seen) -> None:
    behind = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)  # how far each key is behind each query
    for mask, (causal, window) in zip(seen.masks, seen.meant):
        meant = behind.abs() < (window or TOKENS)
        if causal:
            meant &= behind >= 0
        if (mask.cpu() != meant).any():
            kind = "causal" if causal else "two-sided"
            refuse(f"{type(model).__name__}'s attention mask, which is not the {kind} one that its attention asks for")


def _compare_with_halves(model: Any, inputs: dict[str, Tensor]) -> None:
    """For what no operator shows: a step for the first or last rows, or one that goes by the input's length, or a
    kernel that torch does not see.
    """
    whole = _run(model, inputs)[0][0].float()
    for rows in (slice(TOKENS // 2), slice(TOKENS // 2, None)):
        right = whole[:, rows]
        alone = _run(model, {name: x[:, rows] for name, x in inputs.items()})[0][0].float()
        limit = torch.finfo(model.dtype).eps ** 0.5 * right.abs().max()
        if alone.shape != right.shape or (alone - right).abs().max() > limit:
            mixing = Mixing("", "half a sequence gives other results when it is run alone")
            raise _mixes_tokens(model, mixing, is_placed=False)


def _numbering(model: Any, ids: Tensor, pad_id: int) -> Numbering | None:
    """The positions that give, bit for bit, what the model gives without any."""
    ids, real = ids.clone(), torch.ones_like(ids, dtype=torch.bool)
    real[:, [0, 1, 5]] = False
    if 0 <= pad_id < model.get_input_embeddings().weight.size(0):
        ids[:, [0, 1, 7]] = pad_id  # so the mask and the pad tokens disagree in places

    def results(**positions: Tensor) -> list[Tensor]:
        output, seen = _run(model, {"input_ids": ids, "attention_mask": real.long(), **positions})
        return [output[0][real], *(x[:, :, real[0]] for x in seen.queries_and_keys)]

    own = results()
    for numbering in NUMBERINGS:
        try:
            if all(map(torch.equal, own, results(position_ids=numbering(ids, real, pad_id)))):
                return numbering
        except Unsupported:  # positions that the model does not have
            continue
    return None
