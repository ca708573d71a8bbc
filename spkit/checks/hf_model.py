"""`spkit.hf.check`: `check_module` for a transformers model and a batch of the user's own."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from spkit.checks.arguments import Arguments
from spkit.checks.copies import converted
from spkit.checks.module import verdict_on
from spkit.checks.module_runs import ModuleRuns
from spkit.checks.module_verdict import COLUMNS, ModuleCheck
from spkit.checks.runner import Runner
from spkit.checks.state import gradient_of
from spkit.checks.unsharded import ModuleUnderTest, Seen
from spkit.checks.verdict import case_row, cases_table
from spkit.errors import Unsupported
from spkit.hf.batch import IGNORE, Packing, shard_batch
from spkit.hf.gradients import sum_gradients
from spkit.hf.model import parallelize
from spkit.hf.probe import MixesTokens
from spkit.layout.chips import Chip
from spkit.layout.mask import Mask
from spkit.layout.padding import Layout
from spkit.ops.groups import Group, current_device, sum_dtype
from spkit.oracle.comparison import Part
from spkit.oracle.crash import LIMITS
from spkit.oracle.harness import Attempt
from spkit.ranks.ranks import Ranks

_SAME_LOSS = 1e-5  # of its size, in float32
_MODEL_INPUTS = ("input_ids", "position_ids", "token_type_ids")


@torch.inference_mode(False)
def check(
    model: Any,
    batch: Mapping[str, Any] | Tensor,
    ranks: Ranks,
    *,
    order: str | Layout = "contiguous",
    dtype: object = "float32",
    chip: str | Chip | None = None,
    backward: bool = True,
    timeout: float = 300,
    **options: Any,
) -> ModuleCheck:
    """Compare `model` on shards of `batch` with itself unsharded: logits, gradients and, given labels, the loss.

    `batch` holds the arguments of `shard_batch`, as a tokenizer or a collator gives them, or is just the input_ids.
    `options` go to `parallelize`, such as `strategy`. The model is copied, and never changed.
    """
    if not isinstance(batch, Mapping | Tensor) or (isinstance(batch, Mapping) and "input_ids" not in batch):
        raise ValueError('batch must have input_ids, as tokenizer(text, return_tensors="pt") does, or be those.')
    given = {"input_ids": batch} if isinstance(batch, Tensor) else batch
    if given.get("order") is not None or given.get("group") is not None:
        raise ValueError("batch must hold no order or group. Give order to check, which uses all the ranks.")
    whole = {name: _on(x, "cpu") for name, x in given.items() if x is not None}
    runner = Runner(
        ranks, chip=chip, dtype=dtype, order=order, seed=0, timeout=timeout, backward=backward, refusals=LIMITS
    )
    if runner.cuts_itself:
        raise ValueError('order="whole" is for code that does its own cutting. spkit.hf cuts by shard_batch.')
    try:
        packing = shard_batch(**whole).layout
        with parallelize(model, **options) as parallelized:
            kept = {}
            if _is_packed(packing) and "position_ids" not in whole:  # a document keeps them in a row of its own
                kept["position_ids"] = parallelized.traits.positions(whole["input_ids"], packing.real)
    except Unsupported as refusal:
        return _refused(refusal, runner, whole["input_ids"].numel())

    under_test = _Model(
        model,
        partial(_OnShards, whole, options),
        lambda seq_len: torch.arange(seq_len)[None],  # only its length is used
        dim=1,
        split={},
        sync=(lambda on_shards, group: sum_gradients(on_shards.model, group)) if runner.backward else None,
        backward=runner.backward,
        batch=UnshardedBatch.of(whole | kept, packing),
        weights_need_a_gradient=getattr(given.get("loss_weights"), "requires_grad", False),
    )
    tokens = packing.padding.seq_len
    mask = Mask.of(tokens, causal=True, cu_seqlens=packing.cu_seqlens)
    return verdict_on(ModuleRuns(under_test, runner, mask), tokens)


def _on(x: Any, device: Any) -> Any:
    return x.detach().to(device) if isinstance(x, Tensor) else x


class _OnShards:
    """A training step's forward half, as the manual gives it."""

    def __init__(
        self, whole: dict[str, Any], options: dict[str, Any], model: Any, layout: Layout, group: Group
    ) -> None:
        self.model, self.has_loss = model, "labels" in whole or "loss_weights" in whole
        parallelize(model, **options)
        on_device = {name: _on(x, current_device()) for name, x in whole.items()}
        self.batch = shard_batch(**on_device, group=group, order=layout.order)

    def __call__(self, _: Tensor) -> dict[str, Tensor]:
        name, out = next(iter(self.model(**self.batch.inputs, return_dict=True).items()))
        return {name: out, "loss": self.batch.loss(out)} if self.has_loss else {name: out}


@dataclass(frozen=True)
class UnshardedBatch:
    """Unsharded, the model gets the batch in rows. Its tensors are then packed as the ranks' are, to be compared."""

    rows: dict[str, Tensor]
    targets: tuple[Tensor, Tensor] | None  # each real token's label, and that label's weight
    are_shifted: bool
    was_packed: bool
    had_a_mask: bool
    given_labels: Tensor | None  # where the model can take them as they came, those of pad positions too

    @classmethod
    def of(cls, whole: dict[str, Any], packing: Packing) -> "UnshardedBatch":
        has_loss = "labels" in whole or "loss_weights" in whole
        targets = _targets(whole, packing) if has_loss else None
        labels = None if _is_packed(packing) else whole.get("labels")
        are_shifted, had_a_mask = whole.get("shift_labels", True), "attention_mask" in whole
        return cls(_rows(whole, packing), targets, are_shifted, _is_packed(packing), had_a_mask, labels)

    @property
    def positions_jump(self) -> bool:
        """Or repeat, within a document."""
        if "position_ids" not in self.rows:
            return False
        return bool((self.rows["position_ids"].diff() != 1)[self.rows["attention_mask"][:, 1:].bool()].any())

    def all_outputs_of(self, model: Any, **more: Tensor) -> Mapping[str, Any]:
        """The model may be a float64 copy."""
        if model.dtype == torch.float64:  # which torch's grouped matmul does not take
            model.set_experts_implementation("eager")
        rows = {name: x.to(model.device) for name, x in (self.rows | more).items()}
        return model(**rows, use_cache=False, return_dict=True)

    def outputs_of(self, model: Any) -> dict[str, Tensor]:
        """Its first output by name and, given labels, the loss."""
        name, out = next(iter(self.all_outputs_of(model).items()))
        out = self.packed(out)
        if not self.targets:
            return {name: out}
        labels, weights = (x.to(out.device) for x in self.targets)
        if out.ndim != 3:
            raise ValueError(f"labels need a score for each class, and the model's {name} has none. Leave them out.")
        if labels.max() >= out.size(-1):
            raise ValueError(f"a label is {labels.max()}, but the model's {name} has only {out.size(-1)} classes.")
        losses = cross_entropy(out[0].to(sum_dtype(out.dtype)), labels, ignore_index=IGNORE, reduction="none")
        weights = weights.to(losses.dtype)
        return {name: out, "loss": (losses * weights).sum() / (float(weights.sum()) or 1)}

    def has_the_models_loss(self, model: Any) -> bool:
        """A model may shift its labels where the batch does not, or the reverse, or add terms of its own.

        Such a term may show only in the gradients, as label smoothing does on a random model.
        """
        assert self.targets
        real, (labels, _) = self.rows["attention_mask"].bool(), self.targets
        in_rows = torch.full(real.shape, IGNORE).masked_scatter(real, labels)
        in_rows = in_rows.roll(1, 1) if self.are_shifted else in_rows
        given = in_rows if self.given_labels is None else self.given_labels.long()
        try:
            own = self.all_outputs_of(model, labels=given)["loss"]
        except Exception:  # it has no loss, or none for a label on each token
            return False
        unweighted = replace(self, targets=(labels, labels != IGNORE)).outputs_of(model)["loss"]
        if not own.nan_to_num().isclose(unweighted, rtol=_SAME_LOSS).all():
            return False
        if not own.requires_grad:
            return True
        own.backward()
        largest = _largest_gradient(model)
        for parameter in model.parameters():  # and not the loss: a router may inject a gradient that ignores its sign
            parameter.grad = -gradient_of(parameter)
        unweighted.backward()  # which leaves the difference
        return _largest_gradient(model) <= _SAME_LOSS * largest

    def packed(self, x: Tensor) -> Tensor:
        real = self.rows["attention_mask"].to(x.device, torch.bool)
        if x.shape[:2] in (real.shape, (1, real.size(1))):
            return x.expand(len(real), *x.shape[1:])[real][None]
        return x[real.flatten()] if x.shape[:1] == (real.numel(),) else x  # experts take the tokens flat


@dataclass(frozen=True, kw_only=True)
class _Model(ModuleUnderTest):
    batch: UnshardedBatch
    weights_need_a_gradient: bool
    draws_inputs = False

    @property
    def takes_pad_rows(self) -> bool:
        return False  # shard_batch fills them

    def _observe(self, unsharded: nn.Module, arguments: Arguments) -> Seen:
        seen = super()._observe(unsharded, arguments)
        with torch.no_grad():
            _, *others = self.batch.all_outputs_of(converted(unsharded))
        left_out = [f"the model's {name}" for name in others]
        with torch.set_grad_enabled(self.backward):
            if self.batch.targets and not self.batch.has_the_models_loss(converted(unsharded).float()):
                left_out.append("the loss that the model itself gives for labels, which is not what batch.loss gives")
        return seen._replace(not_compared=[*seen.not_compared, *left_out])

    def call(self, module: nn.Module, arguments: Arguments, tensors: Mapping[Part, Tensor]) -> dict[str, Tensor]:
        return self.batch.outputs_of(module)

    def other_lengths(self, seq_len: int) -> Iterable[int]:
        return ()  # the batch has one

    def unset_parameters(self, arguments: Arguments) -> Iterable[str]:
        return ()  # spkit.hf refuses those that the batch does not give

    def hidden_by_inputs(self, seen: Collection[Seen], with_tokens: Collection[Part]) -> Iterator[str]:
        real = self.batch.rows["attention_mask"]
        if len(real) == 1:
            yield "a batch of more than one row or document"
        elif real.all():
            yield "rows of unequal lengths"
        if self.batch.was_packed:
            yield "the model's own result on packed rows, since the reference gives each document a row"
        if self.batch.positions_jump and not self.batch.had_a_mask:
            yield (
                "the model's own result without a mask, where it may start a document at each jump or repeat of "
                "position_ids (spkit does not, and its reference got a mask of ones)"
            )
        if not self.batch.targets:
            yield "a loss, since the batch has no labels"
        if self.weights_need_a_gradient:
            yield "the gradient of loss_weights, which are taken for constants"

    def as_sharded(self, x: Tensor) -> Tensor:
        return self.batch.packed(x)


def _largest_gradient(model: nn.Module) -> float:
    return max((float(gradient_of(x).nan_to_num().abs().max()) for x in model.parameters() if x.numel()), default=0)


def _is_packed(packing: Packing) -> bool:
    return len(packing.cu_seqlens) - 1 > int(packing.real.any(1).sum())


def _rows(whole: dict[str, Any], packing: Packing) -> dict[str, Tensor]:
    """The batch as it came or, since only some models would keep packed documents apart, with a row for each."""
    inputs = {name: whole[name].expand_as(packing.real) for name in _MODEL_INPUTS if name in whole}
    # Without a mask, transformers would start a document at every position that is not one more than the last.
    inputs["attention_mask"] = packing.real.long()
    if not _is_packed(packing):
        return inputs
    lengths = [stop - start for start, stop in pairwise(packing.cu_seqlens)]
    return {name: pad_sequence(x[packing.real].split(lengths), batch_first=True) for name, x in inputs.items()}


def _targets(whole: dict[str, Any], packing: Packing) -> tuple[Tensor, Tensor]:
    labels = whole.get("labels", whole["input_ids"])[packing.real].long()
    weights = whole.get("loss_weights", torch.ones_like(packing.real))[packing.real]
    if whole.get("shift_labels", True):
        columns = packing.real.nonzero()[:, 1]
        labels, weights = labels.roll(-1).where(columns.roll(-1) == columns + 1, IGNORE), weights.roll(-1)
        labels[[stop - 1 for stop in packing.cu_seqlens[1:]]] = IGNORE
    return labels, weights * (labels != IGNORE)


@dataclass(frozen=True, repr=False)
class _Refused(ModuleCheck):
    layer: str | None = None

    @property
    def first_divergence(self) -> str | None:
        return self.layer or None

    def _remarks(self) -> Iterator[str]:
        yield "Nothing was compared."


def _refused(refusal: Unsupported, runner: Runner, tokens: int) -> ModuleCheck:
    case = case_row(f"S={tokens}", tokens, Attempt("unsupported", str(refusal))) | {"bytes_backward": None}
    layer = refusal.layer if isinstance(refusal, MixesTokens) else None
    return _Refused(pd.DataFrame(columns=COLUMNS), [], str(runner), cases_table([case]), [], layer=layer)
