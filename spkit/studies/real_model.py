"""A pretrained model on real text, sharded, against the same model unsharded."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy

from spkit import hf
from spkit.lab.measure import Method, Point, Trial
from spkit.lab.results import Row, read_text
from spkit.lab.verdict import Errors, distance, tolerance
from spkit.layout.display import count_text
from spkit.layout.errors import Unsupported
from spkit.layout.models import Geometry
from spkit.ops.transport import Group, current_device
from spkit.studies.attention import head_ranks, predicted

import transformers  # isort: skip  (after spkit.hf, which says what to install)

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
    model: Geometry, text: str, seq_lens: Iterable[int], strategies: Iterable[str], grad_seq_lens: Iterable[int] = ()
) -> list[Method]:
    """One method a strategy, and the control. A language model is judged by its logits, an encoder by its states."""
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

    def predict(strategy: str, point: Point) -> Row:
        if point.seq_len > most:
            raise Unsupported(f"{source} has {most} positions.")
        if point.dtype == "float64":
            raise Unsupported("transformers computes norms and rotations in float32 even in a float64 model. Use fp32.")
        row = predicted(strategy, point)
        return {**row, "bytes_predicted": row["bytes_predicted"] * config.num_hidden_layers}

    def method(name: str, strategy: str, control: bool = False) -> Method:
        prepare = partial(_prepare, ids, strategy, control, frozenset(grad_seq_lens))
        fixed = {"model": replace(model, name=source), "causal": causal}
        return Method(name, prepare, partial(predict, strategy), control, fixed)

    return [*(method(name, name) for name in strategies), method("positions restart", "ulysses", control=True)]


@lru_cache(maxsize=1)
def _load(source: str, causal: bool, dtype: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    return auto.from_pretrained(source, dtype=getattr(torch, dtype)).to(current_device()).eval()


@lru_cache(maxsize=1)
def _in_float64(model: Any) -> Any:
    return copy.deepcopy(model).cpu().double()


def _take_gradients(model: Any) -> list[Tensor]:
    grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    model.zero_grad()
    return grads


def _next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return cross_entropy(
        logits[0, :-1].to(torch.promote_types(logits.dtype, torch.float32)), ids[0, 1:].to(logits.device)
    )


@lru_cache(maxsize=1)
def _solved(model: Any, tokens: tuple[int, ...], with_grads: bool) -> SimpleNamespace:
    ids = torch.tensor([tokens])

    def unsharded(model: Any) -> tuple[Tensor, list[Tensor]]:
        with torch.set_grad_enabled(with_grads):
            out = model(input_ids=ids.to(model.device), use_cache=False)[0]
            if with_grads:
                _next_token_loss(out, ids).backward()
        return out.detach(), _take_gradients(model)

    (out, grads), (plain, plain_grads) = unsharded(_in_float64(model)), unsharded(model)
    grad_limit = tolerance(plain_grads, grads, model.dtype) if with_grads else None
    return SimpleNamespace(
        out=out, grads=grads, plain=plain.cpu(), limit=tolerance([plain], [out], model.dtype), grad_limit=grad_limit
    )


def _prepare(
    ids: Tensor, strategy: str, control: bool, grad_seq_lens: frozenset[int], point: Point, group: Group
) -> Trial:
    while _active:
        _active.pop().undo()
    model, ids = _load(point.model.name, point.causal, point.dtype), ids[None, : point.seq_len]
    has_loss = point.causal and point.seq_len > 1
    with_grads = has_loss and point.seq_len in grad_seq_lens
    # Only the first rank holds the float64 model and judges.
    truth = _solved(model, tuple(ids[0].tolist()), with_grads) if dist.get_rank(group) == 0 else None
    _active.append(hf.parallelize(model, strategy=strategy, head_ranks=head_ranks(strategy, point.world_size)))
    batch = hf.shard_batch(ids.to(current_device()), group=group, order=point.order)
    if control:
        batch.inputs["position_ids"] = torch.arange(point.padding.shard_len, device=current_device())[None]

    def judge(out: Tensor, grads: Any) -> Errors:
        whole = batch.gather(out.detach())
        errors = (distance([whole], [truth.out]), truth.limit) if truth else (0.0, 0.0)
        if grads is None:
            return Errors(*errors)
        hf.sum_gradients(model, group)
        summed = _take_gradients(model)
        return Errors(*errors, *((distance(summed, truth.grads), truth.grad_limit) if truth else (0.0, 0.0)))

    def extras(out: Tensor) -> Row:
        if not has_loss:
            return {}
        loss, top = batch.loss(out.detach()), batch.gather(out.argmax(-1)).cpu()
        if not truth:
            return {}
        agreement = (top == truth.plain.argmax(-1)).double().mean()
        return {
            "top1_agreement": float(agreement),
            "loss": float(loss),
            "loss_unsharded": float(_next_token_loss(truth.plain, ids)),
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
