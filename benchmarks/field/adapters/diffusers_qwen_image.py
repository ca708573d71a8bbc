"""diffusers' Qwen-Image, whose `ulysses_anything` cuts any length itself. One prompt has 6 tokens, and one has 4."""

import torch
from diffusers import ContextParallelConfig, QwenImageTransformer2DModel

import spkit


def parallelize(model, layout, group):
    model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=group.size(), ulysses_anything=True))
    return model


def inputs(seq_len):
    image = {"hidden_states": torch.randn(2, seq_len, 4), "img_shapes": [(1, 1, seq_len)] * 2}
    mask = torch.arange(6) < torch.tensor([[6], [4]])
    text = {"encoder_hidden_states": torch.randn(2, 6, 16), "encoder_hidden_states_mask": mask}
    return {**image, **text, "timestep": torch.rand(2)}


def check(ranks):
    heads = {"num_attention_heads": ranks.world_size, "attention_head_dim": 12, "axes_dims_rope": (4, 4, 4)}
    model = QwenImageTransformer2DModel(in_channels=4, out_channels=1, num_layers=2, joint_attention_dim=16, **heads)
    settings = {"order": "whole", "seq_lens": [15, 16, 17], "backward": False, "strict": True}
    return spkit.check_module(model, parallelize, inputs, ranks, **settings)
