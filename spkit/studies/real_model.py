"""A pretrained model on real text, sharded, against the same model unsharded."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor

from spkit import hf
from spkit.checks.copies import converted
from spkit.checks.hf_model import UnshardedBatch
from spkit.errors import Unsupported
from spkit.hf.probe import Traits
from spkit.lab.study import Method, Point, Row
from spkit.layout.padding import Layout
from spkit.models import Geometry
from spkit.ops.groups import Group, current_device
from spkit.oracle.comparison import OUTPUT, Expected, Part
from spkit.oracle.errors import Errors
from spkit.oracle.harness import Trial
from spkit.oracle.runs import Convert, Results, kernels_for
from spkit.oracle.tolerance import expect
from spkit.ranks.devices import on_first_rank
from spkit.studies.attention import options, predicted
from spkit.text.display import count_text
from spkit.text.tables import read_text

import transformers  # isort: skip  (after spkit.hf, which says what to install)


class Fault(NamedTuple):
    """What a control gets wrong."""

    spoil: Callable[[hf.Batch, int], None] = lambda batch, rank: None  # changes a rank's batch, in place
    sums_gradients: bool = True


def _restart_positions(batch: hf.Batch, rank: int) -> None:
    positions = batch.inputs["position_ids"]
    batch.inputs["position_ids"] = torch.arange(positions.size(1), device=positions.device)[None]


_active: list[hf.Parallelized] = []


def read_prose(text_file: Path | None) -> str:
    """The user's file, or Python's language reference as it ships with the interpreter."""
    if text_file is None:
        return "\n".join(
            topics[name] for name in ("objects", "execmodel", "naming", "specialnames", "compound") if name in topics
        )
    try:
        text = read_text(text_file)
    except OSError as error:
        raise ValueError(f"text_file: {text_file} cannot be read ({error.strerror}).") from None
    if "\0" in text or text.startswith("%PDF") or not text.strip():
        raise ValueError(f"text_file: {text_file} is empty or not plain text. Save it as .txt.")
    return text


def methods(
    model: Geometry,
    text: str,
    seq_lens: Iterable[int],
    strategies: Iterable[str],
    grad_seq_lens: Iterable[int] = (),
    controls: Mapping[str, Callable[[hf.Batch, int], None]] | None = None,
) -> list[Method]:
    """One method a strategy, and the controls. A language model is judged by its logits, an encoder by its states.

    `controls` are more of your own, by name: `spoil(batch, rank)` changes a rank's batch before the model sees it.
    """
    source = str(Path(model.source).expanduser().parent if model.source.endswith(".json") else model.source)
    try:
        config, tokenizer = (
            auto.from_pretrained(source) for auto in (transformers.AutoConfig, transformers.AutoTokenizer)
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model: {source!r} could not be loaded. This notebook needs weights, so pass a Hugging Face id or a "
            f"model's folder, not a preset. ({str(error).splitlines()[0]})"
        ) from None
    causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())
    most = getattr(config, "max_position_embeddings", None) or max(seq_lens)
    longest = min(max(seq_lens), most)
    ids = torch.tensor(tokenizer(text, truncation=True, max_length=longest)["input_ids"])
    if len(ids) < longest:
        raise ValueError(f"text_file has {len(ids)} tokens, and seq_lens asks for {longest}. Use more text or less.")

    with_grads, windows = frozenset(grad_seq_lens), _windows(config, causal)

    def predict(strategy: str, fault: Fault, point: Point) -> Row:
        if not fault.sums_gradients and point.seq_len not in with_grads:
            raise Unsupported("It is wrong only in backward, which runs at the lengths in grad_seq_lens.")
        if point.seq_len > most:
            raise Unsupported(f"{source} has {most} positions.")
        if point.dtype == "float64":
            raise Unsupported("transformers computes norms and rotations in float32 even in a float64 model. Use fp32.")
        # Backward is left out, since the loss communicates too.
        layers = {window: predicted(strategy, replace(point, window=window)) for window in windows}
        commonest = layers[windows.most_common()[0][0]]
        return {
            "bytes_predicted": sum(count * layers[window]["bytes_predicted"] for window, count in windows.items()),
            "plan": "; ".join(dict.fromkeys(layer["plan"] for layer in layers.values())),
            "work_imbalance": commonest["work_imbalance"],
        }

    def method(name: str, strategy: str, fault: Fault | None = None) -> Method:
        prepare = partial(_prepare, ids, strategy, fault or Fault(), with_grads)
        fixed = {"model": replace(model, name=source), "causal": causal}
        predicts = partial(predict, strategy, fault or Fault())
        return Method(name, prepare, predicts, fault is not None, fixed, editable=name in own_faults)

    own_faults = {name: Fault(spoil) for name, spoil in (controls or {}).items()}
    faults = {"positions restart": Fault(_restart_positions), **own_faults}
    if causal and with_grads:
        faults["gradients not summed"] = Fault(sums_gradients=False)
    return [*(method(name, name) for name in strategies), *(method(name, "ulysses", f) for name, f in faults.items())]


def _windows(config: Any, causal: bool) -> Counter[int | None]:
    """How many layers have each window, in spkit's terms. transformers' two-sided one includes its bound."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return Counter(window + (not causal) if window and kind == "sliding_attention" else None for kind in kinds)


def _be_quiet() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@lru_cache(maxsize=1)
def _load(source: str, causal: bool, dtype: str) -> Any:
    _be_quiet()
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    return auto.from_pretrained(source, dtype=getattr(torch, dtype)).to(current_device()).eval()


@lru_cache(maxsize=1)
def _traits(model: Any) -> Traits:
    """Examining a model takes seconds, so it is not done again at each point."""
    with hf.parallelize(model) as parallelized:
        return parallelized.traits


def first_layers(source: str, count: int) -> Any:
    """A pretrained language model, cut short."""
    config = transformers.AutoConfig.from_pretrained(source)
    config.num_hidden_layers = min(count, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:count]
    _be_quiet()  # about the weights that are left out
    return transformers.AutoModelForCausalLM.from_pretrained(source, config=config)


def _take_gradients(model: Any) -> Results:
    """Each as one row, from the last layer to the first."""
    named = reversed(list(model.named_parameters()))
    grads = {Part("gradient", name): x.grad[None] for name, x in named if x.grad is not None}
    model.zero_grad()
    return grads


class _Solved(NamedTuple):
    expected: dict[Part, Expected]
    plain: dict[str, Tensor]  # the unsharded model's outputs in its own dtype


@lru_cache(maxsize=1)
def _solved(model: Any, tokens: tuple[int, ...], has_loss: bool, with_grads: bool, layout: Layout) -> _Solved:
    """By `hf.check`'s reference, once for all the methods at a point."""
    ids = torch.tensor([tokens])
    whole = {"input_ids": ids, "labels": ids} if has_loss else {"input_ids": ids}
    batch = UnshardedBatch.of(whole, hf.shard_batch(ids).layout)

    def unsharded(convert: Convert) -> Results:
        copy = converted(model, convert)
        with torch.set_grad_enabled(with_grads):
            outputs = batch.outputs_of(copy)
        if with_grads:
            outputs["loss"].backward()
        return {OUTPUT: next(iter(outputs.values())).detach()[0], **_take_gradients(copy)}

    with torch.no_grad():
        plain = batch.outputs_of(model)
    return _Solved(expect(unsharded, model.dtype, current_device(), kernels=kernels_for(unsharded, layout)), plain)


def _prepare(
    ids: Tensor, strategy: str, fault: Fault, grad_seq_lens: frozenset[int], point: Point, group: Group
) -> Trial:
    while _active:
        _active.pop().undo()
    model, ids = _load(point.model.name, point.causal, point.dtype), ids[None, : point.seq_len]
    has_loss = point.causal and point.seq_len > 1
    with_grads = has_loss and point.seq_len in grad_seq_lens
    truth = None
    if dist.get_rank(group) == 0:  # which alone runs the oracle, and judges
        truth = _solved(model, tuple(ids[0].tolist()), has_loss, with_grads, point.padding)
    _active.append(hf.Parallelized(model, _traits(model), options(strategy, point.world_size)))
    batch = hf.shard_batch(ids.to(current_device()), group=group, order=point.padding.order)
    fault.spoil(batch, dist.get_rank(group))

    def judge(out: Tensor, ran_backward: bool | None) -> Errors:
        whole = batch.gather(out.detach())[0]
        if ran_backward and fault.sums_gradients:
            hf.sum_gradients(model, group)
        grads = _take_gradients(model)

        def compare(_: object) -> Errors:
            assert truth
            found = [replace(truth.expected[part].compare(grad), row=None) for part, grad in grads.items()]
            return Errors.of([truth.expected[OUTPUT].compare(whole).placed(point.padding), *found])

        return on_first_rank(compare, None, group)

    def extras(out: Tensor) -> Row:
        if not has_loss:
            return {}
        loss, top = batch.loss(out.detach()), batch.gather(out.argmax(-1)).cpu()
        if not truth:
            return {}
        agreement = (top == truth.plain["logits"].argmax(-1).cpu()).double().mean()
        return {
            "top1_agreement": float(agreement),
            "loss": float(loss),
            "loss_unsharded": float(truth.plain["loss"]),
        }

    def backward(out: Tensor) -> bool:
        batch.loss(out).backward()
        return True  # the gradients are on the parameters

    return Trial(lambda: model(**batch.inputs)[0], judge, backward if with_grads else None, extras)


def findings(table: pd.DataFrame) -> str:
    rows = table[~table.control].dropna(subset="loss")
    if rows.empty:
        return ""
    return (
        f"Top-1 agreement with the unsharded model is at least {rows.top1_agreement.min():.2%}, and the loss differs "
        f"by at most {(rows.loss - rows.loss_unsharded).abs().max():.1e}. "
        f"Parameter gradients were checked at {count_text(rows.grad_error.notna().sum(), 'point')}."
    )
