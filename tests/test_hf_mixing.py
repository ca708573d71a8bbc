"""Tokens that mix outside attention are found by what operators read, whatever the values are."""

import pytest
import torch
from support import exactly, refused
from test_hf import tiny, tokens
from torch.nn import functional as F

import spkit
from spkit import hf


@torch.library.custom_op("spkit_tests::softmax", mutates_args=())
def unknown_operator(x: torch.Tensor, axis: int) -> torch.Tensor:
    return x.softmax(axis)


def shifted_in_place(x):
    x[:, 1:] += 0 * x[:, :-1]
    return x


def rows(x):
    return torch.arange(x.size(1), device=x.device)


def capacity(x):
    """A router that drops an expert's tokens beyond its 1,000th."""
    places = F.one_hot(x[..., :4].argmax(-1), 4).cumsum(1).amax(-1, keepdim=True)
    return x * (places < 1000)


def sorted_by_expert(x):
    order = x[0, :, :4].argmax(-1).argsort()
    return torch.zeros_like(x[0]).index_add(0, order, 2 * x[0][order])[None]


# Of a layer's output and the ids. No value shows any of these on a few tokens.
MIXING = {
    "a mean that rounding hides": lambda x, ids: x + 1e-9 * x.mean(1, keepdim=True),
    "a convolution that starts at 0": lambda x, ids: x + F.conv1d(x.mT, x.new_zeros(72, 72, 3), padding=1).mT,
    "a shift in place": lambda x, ids: shifted_in_place(x),
    "a shift at one id": lambda x, ids: x.roll(1, 1).where(ids[..., None] == 49, x),
    "all after one id": lambda x, ids: x + (ids == 49).cumsum(1)[..., None],
    "a branch on the ids": lambda x, ids: x.flip(1) if (ids == 49).any() else x,
    "a search of the ids": lambda x, ids: x * (1 + len((ids == 49).nonzero())),
    "a list of the ids": lambda x, ids: x * (1 + (49 in ids[0].tolist())),
    "a sum over chosen rows": lambda x, ids: x + x[ids == 49].sum(),
    "a branch on large values": lambda x, ids: x / 2 if x.abs().max() > 1e4 else x,
    "a scale for late rows": lambda x, ids: x * (1 + rows(x) // 8192)[:, None],
    "a matmul over the tokens": lambda x, ids: x + 0 * (x @ x.mT) @ x,
    "a norm over the tokens": lambda x, ids: x + 0 * F.group_norm(x.mT, 72).mT,
    "an operator with no rule": lambda x, ids: x + 0 * unknown_operator(x, 1),
    "the first token": lambda x, ids: x + 0 * x[:, :1],
    "a gather of the row before": lambda x, ids: x + 0 * x.index_select(1, (rows(x) - 1).clamp(min=0)),
    "a gather at one id": lambda x, ids: x[:, rows(x).where(ids[0] != 49, 0)],
    "a scatter at one id": lambda x, ids: x.index_add(1, rows(x).where(ids[0] != 49, 0), x),
    "a fill after one id": lambda x, ids: x.index_put(((ids == 49).cumsum(1) > 0,), x.new_zeros(())),
    "an expert's capacity": lambda x, ids: capacity(x),
}
HARMLESS = {
    "a norm of each token": lambda x, ids: F.layer_norm(x, (72,)),
    "a convolution of width 1": lambda x, ids: F.conv1d(x.mT, x.new_ones(72, 72, 1)).mT,
    "a gate by id": lambda x, ids: x.masked_fill(ids[..., None] == 49, 0),
    "an operator with no rule": lambda x, ids: unknown_operator(x, 2),
    "a fill by id": lambda x, ids: x.index_put((ids == 49,), x.new_zeros(())),
    "there and back": lambda x, ids: x.flip(1).tanh().flip(1),
    "complex numbers": lambda x, ids: torch.view_as_real(torch.polar(x.float(), x.float()))[..., 1].to(x),
    "sorting by expert": lambda x, ids: sorted_by_expert(x),
}


def hooked(change, dtype=torch.bfloat16):
    model, seen = tiny("llama", num_hidden_layers=1, dtype=dtype), {}
    model.model.embed_tokens.register_forward_pre_hook(lambda module, args: seen.update(ids=args[0]))
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: change(out, seen["ids"]))
    return model


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_refused_with_its_layer(name):
    with pytest.raises(spkit.Unsupported, match=r"mix tokens outside attention, such as \S+ model.layers.0.mlp:"):
        hf.parallelize(hooked(MIXING[name]))


@pytest.mark.parametrize("name", HARMLESS)
def test_work_on_each_token_alone_is_accepted(name):
    with hf.parallelize(model := hooked(HARMLESS[name])):
        assert model(**hf.shard_batch(tokens()).inputs).logits.isfinite().all()


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_experts_are_accepted(experts):
    with hf.parallelize(model := tiny("mixtral", num_hidden_layers=1, experts_implementation=experts)):
        assert model(**hf.shard_batch(tokens()).inputs).logits.isfinite().all()


BY_PLACE = {
    "the length": lambda x, ids: x * x.size(1),
    "the first row": lambda x, ids: torch.cat([2 * x[:, :1], x[:, 1:]], 1),
    "the last row": lambda x, ids: torch.cat([x[:, :-1], 2 * x[:, -1:]], 1),
}


@pytest.mark.parametrize("name", BY_PLACE)
def test_a_step_that_goes_by_the_length_or_by_a_rows_place_is_refused(name):
    refused(lambda: hf.parallelize(hooked(BY_PLACE[name], torch.float32)), "half a sequence")


def test_mixing_in_training_alone_is_refused_there_and_the_probe_leaves_no_trace():
    model = hooked(lambda x, ids: model.norm(x.mT).mT, torch.float32)
    model.norm = torch.nn.BatchNorm1d(72, device=model.device)
    model.model.layers[0].self_attn.register_forward_hook(
        lambda module, _, out: (F.dropout(out[0], 0.1, module.training), None)
    )
    before, random_state = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    with hf.parallelize(model):
        exactly((model.state_dict(), torch.get_rng_state()), (before, random_state))
        batch = hf.shard_batch(tokens())
        refused(lambda: model(**batch.inputs), "batch_norm.*in training mode only")
        assert model.eval()(**batch.inputs).logits.isfinite().all()


def test_an_embedding_that_counts_its_ids_is_refused_where_it_trains():
    model, batch = hooked(lambda x, ids: x, torch.float32), hf.shard_batch(tokens())
    model.get_input_embeddings().scale_grad_by_freq = True
    with hf.parallelize(model.train()):
        refused(lambda: model(**batch.inputs), "scale_grad_by_freq.*in training mode only")
    model.get_input_embeddings().requires_grad_(False)
    with hf.parallelize(model):
        assert model(**batch.inputs).logits.isfinite().all()


def test_an_argument_of_attention_that_is_not_known_is_refused():
    model = tiny("llama", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"stride": 2}), with_kwargs=True)
    refused(lambda: hf.parallelize(model), "argument stride of LlamaAttention")
