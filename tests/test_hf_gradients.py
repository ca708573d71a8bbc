"""However a step is put together, `sum_gradients` leaves the unsharded gradients."""

import copy
import pickle

import pytest
import torch
from support import SUBGROUP, close, exactly, on
from test_hf import NO_DROPOUT, take_gradients, tiny, tokens
from torch import nn
from torch.nn.functional import cross_entropy

from spkit import hf
from spkit.ranks.devices import subgroup


def next_token_loss(logits, ids, reduction="mean"):
    return cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction=reduction)


def same_gradients(model, expected):
    close(take_gradients(model), expected, rtol=1e-4, atol=1e-5)


# Of the model, a head outside it, the whole hidden states, and the model's own loss.
WHOLE_LOSSES = {
    "pooled": lambda model, head, states, loss: states.mean(1).square().sum(),
    "a head of the user's": lambda model, head, states, loss: head(states[:, 0]).square().sum(),
    "its weight, transposed": lambda model, head, states, loss: (states.mean(1) @ head.weight.T).square().sum(),
    "the model's tied head": lambda model, head, states, loss: model.cls(states).square().mean(),
    "beside batch.loss": lambda model, head, states, loss: loss + head(states.amax(1)).mean(),
}


@pytest.mark.parametrize("name", WHOLE_LOSSES)
def test_a_loss_that_every_rank_computes_whole(ranks, name):
    def fn(rank, group):
        model, ids = tiny("bert", "AutoModelForMaskedLM", num_hidden_layers=1, **NO_DROPOUT), tokens()
        both = nn.ModuleList([model, head := nn.Linear(72, 3, device=ids.device)])
        output = model(ids, labels=ids, output_hidden_states=True)
        WHOLE_LOSSES[name](model, head, output.hidden_states[-1], output.loss).backward()
        expected = take_gradients(both)

        with hf.parallelize(model):
            batch = hf.shard_batch(ids, shift_labels=False, group=group)
            for summed in (model, both):  # a head is right whether or not it is passed
                output = model(**batch.inputs, output_hidden_states=True)
                states = batch.gather(output.hidden_states[-1])
                WHOLE_LOSSES[name](model, head, states, batch.loss(output.logits)).backward()
                hf.sum_gradients(summed, group)
                hf.sum_gradients(summed, group)
                same_gradients(both, expected)

    on(ranks, SUBGROUP, fn)


def test_what_is_gathered_prints_and_saves_as_any_tensor(ranks):
    def fn(rank, group):
        batch = hf.shard_batch(tokens(), group=group)
        total = batch.gather(batch.shard(torch.ones_like(tokens(), dtype=torch.float32))).sum().cpu()
        return f"{total:.1f} {total!r}", type(pickle.loads(pickle.dumps(total))), copy.deepcopy(total).item()

    assert on(ranks, 2, fn) == [("26.0 tensor(26.)", torch.Tensor, 26)] * 2


@pytest.mark.parametrize("sums", [(0, 0, 1), (1, 1, 1), (0, 2, 2)], ids=["at the end", "each time", "twice"])
def test_micro_batches(ranks, sums):
    def fn(rank, group):
        model, ids = tiny("llama", num_hidden_layers=1), tokens(3)
        # As an expert may be, this is used on one rank, and in one micro-batch.
        model.rare = nn.Parameter(torch.ones((), device=ids.device))
        (next_token_loss(model(ids).logits, ids) + model.rare).backward()
        expected = take_gradients(model)
        with hf.parallelize(model):
            for _ in range(2):
                model.zero_grad(set_to_none=False)
                for step, (row, times) in enumerate(zip(ids.split(1), sums)):
                    batch = hf.shard_batch(row, group=group)
                    loss = batch.loss(model(**batch.inputs).logits) * batch.label_count / 36
                    (loss + model.rare if rank == step == 1 else loss).backward()
                    for _ in range(times):
                        hf.sum_gradients(model, group)
                torch.autograd.grad(model.lm_head.weight.sum(), model.lm_head.weight)  # which leaves .grad alone
                close({name: x.grad for name, x in model.named_parameters()}, expected, rtol=1e-4, atol=1e-5)

    on(ranks, 3, fn)


def test_summing_over_a_second_group(ranks):
    def fn(rank, group):
        across, down = ([subgroup(members) for members in ways] for ways in ([(0, 1), (2, 3)], [(0, 2), (1, 3)]))
        layer = nn.Linear(1, 1, bias=False, device=tokens().device)
        for _ in range(2):
            (layer.weight * 10**rank).sum().backward()
            for each in (across[rank // 2], down[rank % 2]) * 2:
                hf.sum_gradients(layer, each)
        return layer.weight.grad.item()

    assert on(ranks, 4, fn) == [2222] * 4


def test_loss_weights_move_with_their_labels(ranks):
    def fn(rank, group):
        model, ids = tiny("llama", num_hidden_layers=1), tokens()
        weights = (ids % 4).float()
        losses = next_token_loss(model(ids).logits, ids, "none")
        (loss := (losses * weights[:, 1:]).sum() / weights[:, 1:].sum()).backward()
        expected = take_gradients(model)
        with hf.parallelize(model):
            batch = hf.shard_batch(ids, loss_weights=weights, group=group, order="zigzag")
            (sharded_loss := batch.loss(model(**batch.inputs).logits)).backward()
        hf.sum_gradients(model, group)
        close(sharded_loss, loss)
        same_gradients(model, expected)
        exactly(batch.gather(batch.shard(weights)), weights)

    on(ranks, 3, fn)
