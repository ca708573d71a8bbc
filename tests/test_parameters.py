import json
from pathlib import Path

import numpy as np
import pytest
import torch

import spkit
from spkit import Geometry
from spkit.cli import main
from spkit.cli.report import _read_parameters
from spkit.lab.parameters import parse
from spkit.layout.models import find_model


def read(name, value):
    return parse({name: value})[name]


@pytest.mark.parametrize(
    "typed",
    [
        *([128, 256], (128, 256), ["128", 256.0], np.array([128, 256]), range(128, 257, 128), [128, 256, 128]),
        *(
            "[128,256]",
            "128,256",
            "128 256",
            "128;256",
            "128，256",
            "\uff11\uff12\uff18，256",
            " 128, 256, ",
            "['128', '256']",
            "(128,256)",
        ),
    ],
)
def test_lists_of_lengths(typed):
    assert read("seq_lens", typed) == [128, 256]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((128, [128]), (1e3, [1000]), ("1e3", [1000]), ("4k", [4096]), ("32K", [32768]), ("1_024", [1024])),
        *(("1.5k", [1536]), ("1M", [2**20]), ("[32,768]", [32, 768]), ("32, 768", [32, 768]), ("1,2,4", [1, 2, 4])),
    ],
)
def test_spellings_of_a_length(typed, meant):
    assert read("seq_lens", typed) == meant


@pytest.mark.parametrize("typed", ["1,024", "10,000", "32,768", (32, 768), "[1,024]", "1.024", "10 000", "128 16,384"])
def test_ambiguous_lengths(typed):
    with pytest.raises(ValueError, match=r"seq_lens: .* is ambiguous"):
        read("seq_lens", typed)


@pytest.mark.parametrize("typed", [0, -4, 12.5, "abc", "", [], None, True, float("nan"), "1e99", 2**24 + 1, {"a": 1}])
def test_bad_lengths(typed):
    with pytest.raises(ValueError) as caught:
        read("seq_lens", typed)
    assert str(caught.value).startswith(f"seq_lens: {typed!r}")


def test_other_parameters():
    assert {read("overwrite", typed) for typed in ("false", "False", "no", "0", 0, False)} == {False}
    assert read("dtype", ["bf16", "BF16", "bfloat16", "torch.bfloat16", torch.bfloat16]) == ["bfloat16"]
    assert read("dtype", "fp32, half") == ["float32", "float16"] and read("world_size", "2,4") == [2, 4]
    assert read("chip", "None") is None and read("out_dir", 2024) == Path("2024") and read("device", " NPU") == "npu"
    assert read("learning_rate", 0.1) == 0.1
    with pytest.raises(ValueError, match="Did you mean 'seq_lens'"):
        read("seq_len", 128)


QWEN = {"num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584}


def test_one_model_by_every_name(tmp_path):
    (folder := tmp_path / "my model, v2").mkdir()
    (folder / "config.json").write_text(json.dumps(QWEN), encoding="utf-8-sig")
    for typed in ("qwen2.5-7b", "Qwen/Qwen2.5-7B", str(folder), folder / "config.json", [str(folder)]):
        assert read("model", typed) == [Geometry(28, 4, 128, 128, 3584)]
    assert [model.name for model in read("model", "gpt2, Phi-4")] == ["gpt2", "phi-4"]
    assert len(read("model", "HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-135M-Instruct")) == 2
    assert [model.name for model in read("model", [Geometry(8, 2, 4, 4), Geometry(4, 4, 8, 8)])] == [
        "8/2/4/4",
        "4/4/8/8",
    ]
    with pytest.raises(ValueError, match=r"Did you mean 'qwen2\.5-7b'"):
        read("model", "qwen25-7b")


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ({"n_head": 12, "n_embd": 768}, (12, 12, 64, 64, 768)),
        (
            {"num_attention_heads": 71, "num_kv_heads": 71, "multi_query": True, "hidden_size": 4544},
            (71, 1, 64, 64, 4544),
        ),
        (
            {
                "n_head": 128,
                "num_kv_heads": 8,
                "multi_query": True,
                "new_decoder_architecture": True,
                "hidden_size": 8192,
            },
            (128, 8, 64, 64, 8192),
        ),
        ({"hidden_size": 1, "text_config": {**QWEN, "head_dim": 256}}, (28, 4, 256, 256, 3584)),
        ({**QWEN, "num_key_value_heads": None, "head_dim": None}, (28, 28, 128, 128, 3584)),
        ({**QWEN, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}, (28, 4, 192, 128, 3584)),
        ({"n_heads": 48, "d_model": 6144, "attn_config": {"kv_n_heads": 8}}, (48, 8, 128, 128, 6144)),
        ({"hidden_size": 768}, "has no num_attention_heads"),
        ({"n_head": 12}, "has no hidden_size"),
        ({"n_head": 7, "n_embd": 768}, "has no head_dim"),
        ({**QWEN, "num_key_value_heads": [4, 4]}, "num_key_value_heads in"),
        ([], "not a model's config"),
    ],
)
def test_configs_as_models_write_them(tmp_path, config, meant):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if isinstance(meant, str):
        with pytest.raises(ValueError, match=meant):
            find_model(tmp_path)
    else:
        assert find_model(tmp_path) == Geometry(*meant)


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"seq_lens": range(1, 10**12)}, "limit of 2,000"),
        ({"seq_lens": range(1, 1500), "dtype": "fp16,fp32"}, "2,998 points"),
        ({"world_size": 65}, "limit of 64"),
        ({"seq_lens": "16m", "model": "llama-3.1-70b"}, "need at least"),
    ],
)
def test_limits_are_refused_before_anything_is_made(tmp_path, settings, match):
    with pytest.raises(ValueError, match=match):
        spkit.Run("study", out_dir=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_a_parameter_file_is_not_left_to_yamls_guesses(tmp_path):
    (file := tmp_path / "p.yaml").write_text("seq_lens: [1e3, 4k]\r\noverwrite: no\r\nchip: ~\r\n", encoding="utf-16")
    assert parse(_read_parameters(file)) == {"seq_lens": [1000, 4096], "overwrite": False, "chip": None}
    file.write_text("seq_lens: [1,024]")
    with pytest.raises(ValueError, match="ambiguous"):
        parse(_read_parameters(file))
    file.write_text("seed:\N{NO-BREAK SPACE}3", encoding="utf-8")
    assert parse(_read_parameters(file)) == {"seed": 3}
    for data, message in [(b" \n", "must hold lines"), ("out_dir: 结果".encode("gbk"), "Save it as UTF-8")]:
        file.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            _read_parameters(file)


def test_plan(capsys):
    command = "plan --model qwen2.5-7b --world-size 8 --seq-len 128k".split()  # noqa: SIM905
    assert main([*command, "--causal", "--order", "zigzag", "--bandwidth-gb-s", "25", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert 'Pick: strategy="gather_kv"' in shown and "9.395 ms" in shown
    assert f"{42 * 2**17 * 128 * 2:,} bytes, as predicted" in shown
    assert main([*command, "--chip", "310p", "--dtype", "bf16"]) == 1
    assert "Use float16" in capsys.readouterr().out
    assert main([*command[:-1], "32,768"]) == 2
    assert "ambiguous" in capsys.readouterr().err
