"""Tiny randomly initialised models, sharded, against themselves unsharded."""

import copy
import functools

import pytest
import torch
import transformers
from support import SUBGROUP, close, exactly, on, refused
from torch.nn.functional import cross_entropy

import spkit
from spkit import hf
from spkit.models import find_model
from spkit.studies import real_model

SIZES = {
    "vocab_size": 50,
    "hidden_size": 72,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "max_position_embeddings": 13,
}
GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
NO_DROPOUT = {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOWED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


def tiny(kind, head="AutoModelForCausalLM", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | GROUPED | settings)
    return getattr(transformers, head).from_config(config).to(spkit.current_device())


def tokens(rows=2):
    return torch.randint(1, 50, (rows, 13), generator=torch.Generator().manual_seed(1)).to(spkit.current_device())


def take_gradients(model):
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return grads


def _training_step(rank, group, kind, settings, strategy, order):
    model, ids = tiny(kind, **settings), tokens(3)
    mask, positions = torch.ones_like(ids), torch.arange(13, device=ids.device).repeat(3, 1)
    mask[1, 9:], mask[2, :4] = 0, 0
    packed = torch.cat([positions[:, :5], positions[:, :8]], 1)
    model.gradient_checkpointing_enable()

    def unsharded(inputs):
        if "position_ids" in inputs:
            return torch.cat([model(document, use_cache=False).logits for document in ids.split([5, 8], 1)], 1)
        return model(ids, use_cache=False, **inputs).logits

    for inputs in ({}, {"attention_mask": mask}, {"position_ids": packed}):
        real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
        counted = real[:, :-1] & real[:, 1:] & (inputs.get("position_ids", positions)[:, 1:] > 0)
        logits = unsharded(inputs)
        loss = cross_entropy(logits[:, :-1][counted], ids[:, 1:][counted])
        loss.backward()
        expected = take_gradients(model)

        with hf.parallelize(model, strategy=strategy):
            batch = hf.shard_batch(ids, group=group, order=order, **inputs)
            shard = model(**batch.inputs).logits
            (sharded_loss := batch.loss(shard)).backward()
        hf.sum_gradients(model, group)
        close(batch.gather(shard), logits * real[..., None], rtol=1e-4, atol=1e-4)
        close(sharded_loss, loss)
        close(take_gradients(model), expected, rtol=1e-4, atol=1e-4)
        exactly(unsharded(inputs), logits)  # undone


@pytest.mark.parametrize(
    ("kind", "settings", "members", "strategy", "order"),
    [
        ("llama", {}, 4, "ulysses", "contiguous"),
        ("llama", {}, SUBGROUP, "auto", "zigzag"),
        ("llama", {}, 4, "gather_kv", "balanced"),
        ("llama", {}, 3, "ring", "per_document"),
        ("llama", {}, 3, "gather_kv", "thd"),
        ("qwen2", WINDOWED, 4, "gather_kv", "zigzag"),
        ("qwen2", {}, 4, "inner", "contiguous"),
        ("gpt2", {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, 4, "hybrid", "contiguous"),  # learned positions
        ("opt", {"dropout": 0, "ffn_dim": 32}, 3, "ulysses", "zigzag"),  # which does not count padding
        ("afmoe", EXPERTS | {"head_dim": 12}, 3, "ulysses", "contiguous"),  # which passes attention's arguments by name
    ],
)
def test_a_training_step_equals_the_unsharded_one(ranks, kind, settings, members, strategy, order):
    on(ranks, members, _training_step, kind, settings, strategy, order)


@pytest.mark.parametrize(("kind", "positions"), [("bert", 13), ("roberta", 14)])  # whose first is after the pad id
def test_an_encoder_at_its_last_position(ranks, kind, positions):
    def fn(rank, group):
        model, ids = tiny(kind, "AutoModel", max_position_embeddings=positions, **NO_DROPOUT), tokens()
        ids[1, 2] = model.config.pad_token_id  # which RoBERTa does not count, whatever the mask says
        inputs = {"attention_mask": (torch.arange(13) < torch.tensor([[13], [6]])).to(ids), "token_type_ids": ids % 2}
        expected = model(ids, **inputs).last_hidden_state * inputs["attention_mask"][..., None]
        with hf.parallelize(model):
            batch = hf.shard_batch(ids, **inputs)
            output = model(**batch.inputs)
        close(batch.gather(output.last_hidden_state), expected, rtol=1e-4, atol=1e-4)
        assert output.pooler_output is None

    on(ranks, 4, fn)


def test_a_layout_of_ones_own(ranks):
    def fn(rank, group):
        layout = spkit.Layout([[range(2, 3)], [range(0, 2), range(3, 6)]])
        batch = hf.shard_batch(
            ids := torch.arange(10, 16, device=spkit.current_device())[None], group=group, order=layout
        )
        exactly(batch.gather(batch.inputs["input_ids"]), ids)
        refused(lambda: hf.shard_batch(ids[:, :5], group=group, order=layout), "layout of 6 tokens")
        return batch.labels[0].tolist()

    assert on(ranks, 2, fn) == [[13, -100, -100, -100, -100], [11, 12, 14, 15, -100]]


def test_no_label_is_lost_at_a_shards_edge(ranks):
    def fn(rank, group):
        batch = hf.shard_batch(torch.arange(10, 16)[None], group=group)
        return batch.labels[0].tolist(), batch.inputs["position_ids"][0].tolist(), batch.label_count

    assert on(ranks, 2, fn) == [([11, 12, 13], [0, 1, 2], 5), ([14, 15, -100], [3, 4, 5], 5)]


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize(
    ("losses", "counted", "mean"),
    [([1, 2, 3, 4], [1, 1, 1, 1], 2.5), ([1, 2, 3, 6], [0, 0, 1, 1], 4.5), ([1, 2, 3, 6], [0, 1, 1, 1], 11 / 3)],
)
def test_the_loss_is_the_mean_over_all_counted_tokens(ranks, world_size, losses, counted, mean):
    def fn(rank, group):
        ids = torch.tensor([losses], device=spkit.current_device())
        batch = hf.shard_batch(
            ids, labels=ids.where(ids.new_tensor(counted) > 0, -100), shift_labels=False, group=group
        )
        w = torch.ones((), device=ids.device, requires_grad=True)
        (loss := batch.mean(w * batch.inputs["input_ids"])).backward()
        return loss.item(), w.grad.item()

    read, shares = zip(*on(ranks, world_size, fn))
    assert read == pytest.approx([mean] * world_size) and sum(shares) == pytest.approx(mean)


@pytest.mark.parametrize(
    ("kind", "head", "settings", "match"),
    [
        ("gemma2", "AutoModelForCausalLM", {"head_dim": 12}, "soft-capping"),
        ("gpt_oss", "AutoModelForCausalLM", {"head_dim": 12, "num_local_experts": 4}, "sinks"),
        ("lfm2", "AutoModelForCausalLM", {"layer_types": ["conv", "full_attention"]}, "mix tokens outside attention"),
        ("mamba", "AutoModelForCausalLM", {}, "tokens outside attention"),
        ("llama", "AutoModelForSequenceClassification", {}, "tokens outside attention"),
        ("llama", "AutoModelForCausalLM", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama4_text", "AutoModel", {"attention_chunk_size": None, "num_local_experts": 2}, "temperature tuning"),
        ("mobilebert", "AutoModel", {"dtype": torch.bfloat16, "intra_bottleneck_size": 12}, "embeddings: it moves"),
        ("bart", "AutoModelForCausalLM", {"decoder_attention_heads": 6, "decoder_layers": 1}, "ignoring position_ids"),
    ],
)
def test_models_that_would_be_wrong_are_refused(kind, head, settings, match):
    model = tiny(kind, head, **settings)
    before = model.config._attn_implementation
    with pytest.raises(spkit.Unsupported, match=match):
        hf.parallelize(model)
    assert model.config._attn_implementation == before and model.training


def test_a_nested_text_config_is_read_too():
    text = (
        SIZES
        | GROUPED
        | {"head_dim": 12, "num_local_experts": 2, "intermediate_size_mlp": 32, "attention_chunk_size": 4}
    )
    with torch.device("meta"):
        config = transformers.Llama4Config(text_config=text, vision_config={"num_hidden_layers": 1})
        model = transformers.Llama4ForConditionalGeneration(config)
    with pytest.raises(spkit.Unsupported, match="chunked attention"):
        hf.parallelize(model)


def test_calls_that_would_be_wrong_are_refused(ranks):
    def fn(rank, group):
        model, batch = tiny("llama", attention_dropout=0.1), hf.shard_batch(tokens())
        with hf.parallelize(model):
            refused(lambda: model(**batch.inputs), "attention dropout")
            refused(lambda: model.eval().generate(tokens()[:, :3], max_new_tokens=1), "generation with a KV cache")
            refused(lambda: model(**batch.inputs, labels=batch.labels), "batch.loss")
            refused(lambda: model(**batch.inputs, cu_seq_lens_q=torch.tensor([0, 6, 26])), "shard_batch.*cu_seq_lens_q")
            refused(lambda: model(**batch.inputs, new_in_next_release=False), "argument new_in_next_release")
            refused(lambda: model(**batch.inputs | {"position_ids": None}), "without its position_ids")
            refused(lambda: hf.shard_batch(tokens(), pixel_values=torch.ones(3)), "pixel_values", spkit.Unsupported)
            refused(lambda: model(tokens()), "shard_batch")
            refused(lambda: hf.parallelize(model), "already")
        with hf.parallelize(model := tiny("qwen2", **WINDOWED)):  # whose first layer has no window
            refused(lambda: model(**hf.shard_batch(tokens(), tokens() % 4 > 0).inputs), "window.*gaps")

    on(ranks, 4, fn)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_a_shard_is_refused_by_a_model_that_is_not_parallelized(kind, implementation):
    model, batch = tiny(kind, "AutoModel", attn_pdrop=0, **NO_DROPOUT), hf.shard_batch(tokens())
    model.set_attn_implementation(implementation)
    model.gradient_checkpointing_enable()
    refused(lambda: model(**batch.inputs), "not parallelized")
    with hf.parallelize(model):
        states = model(**batch.inputs)[0]
    refused(lambda: model(**batch.inputs), "not parallelized")
    refused(states.sum().backward, "not parallelized")  # which runs the layers again


def test_other_ways_to_call_a_model(ranks):
    def fn(rank, group):
        model, batch = tiny("llama"), hf.shard_batch(tokens())
        with hf.parallelize(model):
            logits = (output := model(**batch.inputs)).logits
            exactly(model.forward(**batch.inputs).logits, logits)
            exactly(model.lm_head(model.model(**batch.inputs).last_hidden_state), logits)
            exactly(model(**batch.inputs, return_dict=False), (logits,))
            embeds = model.get_input_embeddings()(batch.inputs["input_ids"])
            exactly(model(**batch.inputs | {"input_ids": None}, inputs_embeds=embeds).logits, logits)
            exactly(copy.deepcopy(model)(**batch.inputs).logits, logits)
            refused(lambda: model.forward(**batch.inputs, labels=batch.labels), "batch.loss")
            refused(lambda: batch.loss(output), "logits must be a tensor")
        refused(lambda: hf.shard_batch([[1, 2]]), "input_ids must be a tensor")
        refused(lambda: hf.parallelize(torch.nn.Sequential(model)), "Unwrap it")

    on(ranks, 4, fn)


@pytest.mark.parametrize(
    ("marks", "bounds"),
    [
        ({"position_ids": [[0, 1, 2, 3, 3, 3, 3, 5]]}, (0, 8)),
        ({"position_ids": [[0, 1, 0, 0, 1, 2, 1, 2]]}, (0, 2, 3, 6, 8)),
        ({"seq_idx": [[0, 0, 0, 1, 1, 1, 1, 2]]}, (0, 3, 7, 8)),
        ({"cu_seq_lens_q": [0, 3, 3, 8], "cu_seq_lens_k": [0, 3, 3, 8], "max_length_q": 5}, (0, 3, 8)),
        ({"cu_seq_lens_q": [0, 3, 8]}, "both"),
        ({"cu_seq_lens_q": [0, 3, 8], "cu_seq_lens_k": [0, 4, 8]}, "cu_seq_lens_k that differ"),
        ({"cu_seq_lens_q": [0, 3, 7], "cu_seq_lens_k": [0, 3, 7]}, "from 0 to 8"),
        ({"seq_idx": [[0] * 8], "position_ids": [[0, 1, 2, 0, 1, 2, 3, 4]]}, "disagree on whether token 3"),
        ({"max_length_k": 7}, "longest document has 8"),
        ({"loss_weights": [[-1.0] * 8]}, "at least 0"),
        ({"shift_labels": [[1] * 8]}, "True or False"),
    ],
)
def test_where_documents_start(marks, bounds):
    arguments = {"input_ids": torch.arange(8)[None]} | {name: torch.tensor(x) for name, x in marks.items()}
    if isinstance(bounds, str):
        refused(lambda: hf.shard_batch(**arguments), bounds)
    else:
        assert hf.shard_batch(**arguments).layout.cu_seqlens == bounds


def test_a_mask_that_goes_by_token_types_is_refused_on_every_rank(ranks):
    def fn(rank, group):
        model, ids = tiny("hrm_text", head_dim=12, num_key_value_heads=6, H_cycles=1, L_cycles=1).eval(), tokens(1)
        prefix = (torch.arange(13, device=ids.device) < 3).long()[None]  # all on the first rank
        expected = model(ids, token_type_ids=0 * prefix, use_cache=False).logits
        with hf.parallelize(model):
            refused(lambda: model(**hf.shard_batch(ids, token_type_ids=prefix).inputs), "mask.*token_type_ids")
            batch = hf.shard_batch(ids, token_type_ids=0 * prefix)
            close(batch.gather(model(**batch.inputs).logits), expected, rtol=1e-4, atol=1e-4)

    on(ranks, 4, fn)


def collated():
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    return collate([{"input_ids": document.tolist()} for document in tokens(1)[0].split([4, 1, 8])])


def test_check_passes_a_collators_batch(ranks):
    model = tiny("gpt2", num_hidden_layers=1).eval()
    weights = torch.arange(13.0)[None]
    verdict = hf.check(model, collated() | {"loss_weights": weights}, ranks, strategy="gather_kv", order="balanced")
    assert verdict.ok and verdict.first_divergence is None, verdict
    judged = verdict.table[verdict.table.status == "agrees"]
    assert {"transformer.h.0.attn", "transformer.wpe.weight"} <= set(judged.name)


def test_check_names_the_layer_of_a_fault_that_only_long_inputs_show(ranks):
    model, mask = tiny("mixtral", num_hidden_layers=1), torch.ones(4, 13).tril(9).flip(1)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out * 2 if out.size(1) > 12 else out)
    verdict = hf.check(model, {"input_ids": tokens(4), "attention_mask": mask}, ranks, backward=False)
    assert not verdict.ok and verdict.first_divergence == "model.layers.0.mlp", verdict


@pytest.mark.parametrize("mask", [None, torch.ones(1, 8)])
def test_positions_that_repeat_are_one_document(ranks, mask):
    batch = {"input_ids": tokens(1)[:, :8], "position_ids": torch.tensor([0, 1, 2, 3, 3, 3, 3, 5])}
    verdict = hf.check(tiny("llama", num_hidden_layers=1), batch | {"attention_mask": mask}, ranks, backward=False)
    assert verdict and ("own result without a mask" in str(verdict)) == (mask is None)


def test_check_reports_a_refusal(ranks):
    model = tiny("llama")
    assert "pixel_values" in repr(hf.check(model, {"input_ids": tokens(), "pixel_values": torch.ones(3)}, ranks))
    refused(lambda: hf.check(model, ["text"], ranks), "must have input_ids")
    model.model.norm.register_forward_hook(lambda module, args, out: out.cumsum(1))
    verdict = hf.check(model, tokens(), ranks)
    assert not verdict.ok and verdict.first_divergence == "model.norm" and "cumsum" in verdict._repr_html_()


def test_the_real_model(new_run):
    from huggingface_hub import hf_hub_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    methods = real_model.methods(find_model(name), real_model.read_prose(None), [13], ["ulysses"])
    real, control = new_run(seq_lens=13, world_size=2).sweep(methods).itertuples()
    assert (real.status, real.top1_agreement, control.status) == ("ok", 1, "wrong")
    assert real.loss == pytest.approx(real.loss_unsharded, rel=1e-5) and real.bytes_metered == real.bytes_predicted


def test_shards_get_dropout_masks_of_their_own(ranks):
    def fn(rank, group):
        model = tiny("gpt2", embd_pdrop=0.5, attn_pdrop=0, resid_pdrop=0.5).train()
        batch, gradients = hf.shard_batch(tokens(1)[:, :6], group=group), []
        with hf.parallelize(model):
            for checkpointing in (model.gradient_checkpointing_disable, model.gradient_checkpointing_enable):
                checkpointing()
                torch.manual_seed(0)
                out = model(**batch.inputs, output_hidden_states=True)
                batch.loss(out.logits).backward()
                gradients.append(take_gradients(model))
        close(*gradients)
        return (out.hidden_states[0] == 0).flatten().tolist(), float(torch.rand(()))

    masks, next_numbers = zip(*on(ranks, SUBGROUP, fn))
    assert len(set(map(tuple, masks))) == 3 and len(set(next_numbers)) == 1


def test_layers_are_not_dropped_beside_other_dropout():
    model = tiny("opt", layerdrop=0.1, dropout=0.1, word_embed_proj_dim=72).train()
    with hf.parallelize(model), pytest.raises(spkit.Unsupported, match="layerdrop together with other dropout"):
        model(**hf.shard_batch(tokens()).inputs)


def test_the_real_models_bytes_are_predicted_layer_by_layer(monkeypatch):
    config = transformers.AutoConfig.for_model("gemma3_text", num_hidden_layers=26, sliding_window=512)
    config.architectures = ["Gemma3ForCausalLM"]
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", lambda source: config)
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda source: lambda *_, **__: {"input_ids": [0] * 4096}
    )
    model = find_model("gemma-3-1b")
    method = real_model.methods(model, "", [4096], ["gather_kv"])[0]
    point = spkit.Point(
        model=model, world_size=4, seq_len=4096, dtype="float32", causal=True, order="contiguous", chip=None, seed=0
    )
    assert method.predict(point)["bytes_predicted"] == (4 * 6 * 1024 + 22 * 3 * 511) * 2 * 256 * 4


def test_check_names_the_outputs_and_batches_that_it_leaves_out(gloo2):
    model, ids = tiny("llama", num_hidden_layers=1, output_hidden_states=True), torch.arange(6, dtype=torch.int32)[None]
    verdict = hf.check(model, {"input_ids": ids, "labels": ids}, gloo2)
    assert verdict and "the model's hidden_states" in verdict.not_judged
    assert "a batch of more than one row or document" in verdict.not_tried


def test_check_says_where_the_models_own_loss_is_another(gloo2):
    model, ids = tiny("llama", num_hidden_layers=1), tokens()
    real = torch.ones(ids.shape).tril(9).bool()
    batch = {"input_ids": ids, "labels": ids.where(real, -100), "attention_mask": real.long()}
    assert not hf.check(model, batch, gloo2, backward=False).not_judged
    left_padded = {name: x.flip(1) for name, x in batch.items()}  # the model predicts a first label from a pad position
    for change in ({"shift_labels": False}, {"labels": ids}, left_padded):
        [words] = hf.check(model, batch | change, gloo2, backward=False).not_judged
        assert words.startswith("the loss that the model itself gives")


def test_a_model_that_is_sent_to_the_ranks_keeps_its_routers_loss(gloo2):
    def routers_loss(model, ids):
        return model(ids, output_router_logits=True).aux_loss.item()

    model, ids = tiny("mixtral", num_hidden_layers=1).eval(), tokens()
    gloo2.restart()
    assert gloo2.run(routers_loss, model, ids) == pytest.approx([routers_loss(model, ids)] * 2)


def test_a_sparse_embedding_is_summed_and_its_model_comes_back_from_the_ranks(gloo2):
    def step(model, ids):
        hf.parallelize(model)
        batch = hf.shard_batch(ids)
        batch.loss(model(**batch.inputs).logits).backward()
        hf.sum_gradients(model)
        return model.model.embed_tokens.weight.grad.is_sparse, list(model.parameters())

    model = tiny("llama", num_hidden_layers=1, tie_word_embeddings=False)
    model.model.embed_tokens.sparse = True
    assert hf.check(model, tokens(), gloo2)
    assert all(is_sparse and parameters for is_sparse, parameters in gloo2.run(step, model, tokens()))


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
def test_check_says_where_each_row_lies_on_one_rank(gloo2, order):
    verdict = hf.check(tiny("llama", num_hidden_layers=1), torch.arange(8).view(2, 4), gloo2, order=order)
    assert verdict and ("a row or document that lies on several ranks" in verdict.not_tried) == (order == "contiguous")


def test_check_says_that_its_reference_unpacks_documents(gloo2):
    batch = {"input_ids": torch.arange(6)[None], "position_ids": torch.tensor([[0, 1, 0, 1, 2, 3]])}
    verdict = hf.check(tiny("llama", num_hidden_layers=1), batch, gloo2)
    assert verdict and any("gives each document a row" in words for words in verdict.not_tried)
    assert "without a mask" not in str(verdict)


def test_check_says_where_the_models_own_loss_differs_only_in_its_gradient(gloo2):
    model, ids = tiny("llama", num_hidden_layers=1), tokens()
    plain = model.loss_function

    def with_a_penalty(logits, **more):
        penalty = 1e-3 * logits.square().sum()
        return plain(logits, **more) + (penalty - penalty.detach())

    assert not hf.check(model, {"input_ids": ids, "labels": ids}, gloo2).not_judged
    model.loss_function = with_a_penalty
    [words] = hf.check(model, {"input_ids": ids, "labels": ids}, gloo2).not_judged
    assert words.startswith("the loss that the model itself gives")


def test_a_gradient_that_a_layer_injects_is_not_taken_for_another_loss(gloo2):
    def injecting(layer, given, out):
        if out.requires_grad:
            out.register_hook(out.detach().add)

    model, ids = tiny("llama", num_hidden_layers=1), torch.arange(6)[None]
    model.model.layers[0].mlp.register_forward_hook(injecting)
    assert not hf.check(model, {"input_ids": ids, "labels": ids}, gloo2).not_judged


def test_check_refuses_labels_for_one_score_a_token(gloo2):
    model, ids = tiny("electra", "AutoModelForPreTraining").eval(), tokens()
    with pytest.raises(ValueError, match="labels need a score for each class"):
        hf.check(model, {"input_ids": ids, "labels": ids % 2, "shift_labels": False}, gloo2)


def test_check_may_be_called_in_inference_mode(gloo2):
    model, ids = tiny("llama").eval(), tokens()
    with torch.inference_mode():
        verdict = hf.check(model, {"input_ids": ids, "labels": ids}, gloo2)
    assert verdict and "gradient" in set(verdict.table.kind)


def test_check_takes_loss_weights_for_constants(gloo2):
    model, ids = tiny("llama", num_hidden_layers=1), tokens()
    weights = torch.rand(ids.shape, requires_grad=True).exp()
    verdict = hf.check(model, {"input_ids": ids, "labels": ids, "loss_weights": weights}, gloo2)
    assert verdict and "the gradient of loss_weights" in str(verdict)


def test_check_refuses_an_order_in_the_batch(gloo2):
    with pytest.raises(ValueError, match="Give order to check"):
        hf.check(tiny("llama"), {"input_ids": tokens(), "order": "zigzag"}, gloo2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("nemotron_h", {"layers_block_type": ["full_attention", "mlp"]}),
        ("gemma4_text", {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0}),
    ],
)
def test_check_passes_models_whose_layers_differ(gloo2, kind, settings):
    assert hf.check(tiny(kind, **settings).eval(), tokens(), gloo2)


@pytest.mark.quick
@pytest.mark.parametrize("registry", [transformers.AttentionInterface, transformers.AttentionMaskInterface])
def test_a_custom_attention_is_not_replaced_silently(registry, monkeypatch, recwarn):
    model = tiny("llama", attn_implementation="sdpa")
    hf.parallelize(model).undo()
    assert not [each for each in recwarn if "spkit" in str(each.message)]
    usual = registry()["sdpa"]
    monkeypatch.setitem(registry._global_mapping, "sdpa", functools.wraps(usual)(lambda *args, **kwargs: None))
    with pytest.warns(UserWarning, match="registered as 'sdpa' is not transformers' own") as caught:
        hf.parallelize(model).undo()
    assert caught[0].filename == __file__
