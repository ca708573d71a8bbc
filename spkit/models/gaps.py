"""What the reading of a config leaves out or may have misread, and whether that could change the model's sizes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from spkit.models.config import Config
from spkit.models.layers import Model, OtherMixer
from spkit.text.display import count_text

# What is left out leaves the sizes unsettled, unless it is known to be within one of these bounds.
MOST_TOWER_PARAMETERS = 10**9  # under 2 GiB at 16 bits, or 3% of a 64 GiB card, even if every card has a copy
MOST_HEAD_SHARE = 0.01  # of the parameters, for a head that may be tied


class Part(NamedTuple):
    """What is not priced."""

    what: str
    settled_by: str = ""  # empty where it cannot change the sizes much
    only_adds: bool = True


def with_gaps(model: Model, config: Config, views: list[Config], unknown_kinds: list[str], has_window: bool) -> Model:
    """`views` has the config as each layer saw it."""
    parts = [*_guessed_layers(config, unknown_kinds, has_window), *_mixers(model, config), *_extras(model, config)]
    if quantization := _quantization(config):
        what = f"the checkpoint's quantization ({quantization})"
        parts.append(Part(f"{what}. Weights take the dtype's bits, unless weight_bits is given"))
    # This comes after all else that reads keys.
    keys = tuple(dict.fromkeys(key for view in views for key in view.not_understood()))
    guesses = [model.lacking] if model.lacking else list(_unsaid(model, config))
    if keys:
        guesses.append(
            f"Not understood: {', '.join(keys)}. In a copy of the config, remove those that change no size, "
            "and say what the others do in layer_types and per_layer_config."
        )
    left_out = [f"Not priced: {part.what}. {part.settled_by}" for part in parts if part.settled_by]
    return replace(
        model,
        not_priced=tuple(part.what for part in parts),
        not_understood=keys,
        unsettled=(*guesses, *left_out),
        is_lower_bound=not guesses and all(part.only_adds for part in parts),
        quantization=quantization,
        is_sparse=_is_sparse(config),
    )


def _unsaid(model: Model, config: Config) -> Iterator[str]:
    """A model_type names a class, which has defaults of its own for the keys that a config leaves out."""
    if not config.get("model_type"):
        return
    if not model.vocab_size and model.causal:
        yield "The embeddings are not counted: add vocab_size to the config."
    head = model.vocab_size * model.hidden_size
    if config.get("tie_word_embeddings") is None and head > MOST_HEAD_SHARE * model.parameters:
        yield "The head may share the embeddings' weights: set tie_word_embeddings, alike in each part of the config."


def _guessed_layers(config: Config, unknown_kinds: list[str], has_window: bool) -> Iterator[Part]:
    for kind, count in Counter(unknown_kinds).items():
        what = f"the unknown type {kind!r}, in {count_text(count, 'layer')}. It is taken for full attention"
        yield Part(what, "If it is that, write full_attention in layer_types.", only_adds=False)
    if has_window and not config.get("sliding_window"):
        what = "the window, whose size was not found. Those layers are priced as full attention"
        yield Part(what, "Add sliding_window to the config.", only_adds=False)


def _mixers(model: Model, config: Config) -> Iterator[Part]:
    for mixer, count in model.mixers.items():
        if not isinstance(mixer, OtherMixer):
            continue
        what = f"the mixing of tokens in {count_text(count, 'layer')} of {mixer}"
        if not any(mixer.weights):
            yield Part(f"{what}, nor are their weights counted", "Add their weights and state by hand.")
        else:
            yield Part(f"{what}. Their weights and state are counted")
    if _is_sparse(config):
        config.understood.update(("index_head_dim", "index_n_heads"))
        what = "sparse attention and its indexer. Those layers are priced as if they saw every key"
        yield Part(what, "Add the indexer's keys to the cache by hand: index_head_dim for each token and layer.")


def _is_sparse(config: Config) -> bool:
    listed = set(map(str, config.get("layer_types", ())))
    return bool(config.get("index_topk") or {"indexed_attention", "deepseek_sparse_attention"} & listed)


def _extras(model: Model, config: Config) -> Iterator[Part]:
    by_hand = "Add those by hand."
    if config.flag("is_encoder_decoder"):
        yield Part("the decoder, with its weights", by_hand)
    if config.flag("add_cross_attention") or config.get("_class_name"):
        yield Part("cross-attention and conditioning, with their weights", by_hand)
    if config.flag("experts_in_attention"):
        yield Part("the experts within attention, with their weights", by_hand)
    if config.get("num_nextn_predict_layers"):
        yield Part("the layers for multi-token prediction, with their weights. Only speculative decoding loads them")
    sizes = {name: _tower_parameters(values) for name, values in config.towers.items()}
    are_small = all(sizes.values()) and sum(sizes.values()) <= MOST_TOWER_PARAMETERS
    for name, size in sizes.items():
        what = f"the {name} tower, with its weights" + (f" (roughly {size / 1e9:.1f}B parameters)" if size else "")
        yield Part(what, "" if are_small else "If you do not load it, remove it from a copy of the config.")


def _tower_parameters(values: dict[str, Any]) -> int:
    """As if it were a plain transformer with gated MLPs, or 0 where its sizes are not found."""
    tower = Config("a tower", values)
    with suppress(ValueError):
        hidden = tower.size("embed_dim", 0) or tower.size("hidden_size")
        width = tower.size("intermediate_size", 4 * hidden) * (tower.size("num_experts", 0) or 1)
        return (tower.size("depth", 0) or tower.size("num_hidden_layers")) * hidden * (4 * hidden + 3 * width)
    return 0


def _quantization(config: Config) -> str:
    settings, mindie_type = config.collection("quantization_config", dict), config.word("quantize")
    if config.modelslim is not None:
        # Each weight has its type there, and they may differ from the one that is given for the model.
        types = {str(value) for key, value in config.modelslim.items() if key.endswith((".weight", "model_quant_type"))}
        return f"ModelSlim {' and '.join(sorted(types - {'FLOAT'}))}".strip()
    if not settings:
        return mindie_type
    method = settings.get("quant_method") or mindie_type or "its method unnamed"
    return f"{method}, {settings['bits']} bits" if settings.get("bits") else str(method)
