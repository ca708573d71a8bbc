import json
from html import escape
from pathlib import Path

import numpy as np
import pytest
import torch

import spkit
from spkit import Geometry
from spkit.cli import main
from spkit.cli.values import checked, read_file, read_pairs
from spkit.lab.parameters import parse
from spkit.models import find_model

pytestmark = pytest.mark.quick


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
        *(("256,512", [256, 512]), ("384,512", [384, 512]), ("100,200", [100, 200]), ("[24,576]", [24, 576])),
    ],
)
def test_spellings_of_a_length(typed, meant):
    assert read("seq_lens", typed) == meant


@pytest.mark.parametrize(
    "typed",
    ["1,024", "10,000", "32,768", (32, 768), "[1,024]", "1.024", "10 000", "128 16,384", "24,576", (24, 576), "1,536"],
)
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
    assert parse(checked(read_file(file))) == {"seq_lens": [1000, 4096], "overwrite": False, "chip": None}
    file.write_text("seq_lens: [1,024]")
    with pytest.raises(ValueError, match="ambiguous"):
        parse(checked(read_file(file)))
    file.write_text("seed:\N{NO-BREAK SPACE}3", encoding="utf-8")
    assert parse(checked(read_file(file))) == {"seed": 3}
    file.write_text(" \n")
    with pytest.raises(ValueError, match="must hold lines"):
        read_file(file)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("结果", "gbk"), ("结果", "utf-16"), *((text, "cp1252") for text in ("año", "São", "Größe", "“x” 5 €", "modèle"))],
)
def test_text_in_the_encodings_that_people_save(tmp_path, text, encoding):
    (file := tmp_path / "p.yaml").write_text(f"out_dir: {text}", encoding=encoding)
    assert checked(read_file(file)) == {"out_dir": text}


def test_values_are_typed_as_under_papermill_unless_that_would_change_one_of_spkits(tmp_path):
    written = {"use_fix": "False", "layers": "3", "note": "x", "seed": "7", "text_file": "1.10"}
    (file := tmp_path / "p.yaml").write_text("".join(f"{name}: {text}\n" for name, text in written.items()))
    for given in (read_file(file), read_pairs(written.items())):
        assert repr(checked(given)) == repr(
            {"use_fix": False, "layers": 3, "note": "x", "seed": 7, "text_file": "1.10"}
        )


@pytest.mark.parametrize(
    "content",
    [
        "100\n1024\n7\n",
        "My corpus\r\n\r\nlength\r\n100\r\n1 024\r\n7.0\r\n0\r\n",
        'id,n_tokens,source\n1,100,a\n2,"1,024",b\n3,7,"c, d"\n',
        "id;Length\n1;100\n2;1024\n;\n3;7",
        ",len\n0,100\n1,1024\n2,7\n",
        "id,len\n1,100\n2,1024\n3,7\nTotal,1131\n",
        "100, 1024, 7",
        "[100, 1024, 7]",
        '{"length": 100}\n{"length": 1024}\n{"length": 7}\n',
        '{"length": {"0": 100, "1": 1024, "2": 7}}',
        '{"name": "x", "lengths": [100, 1024, 7]}',
        '[{"id": 1, "tokens": 100}, {"id": 2, "tokens": 1024}, {"id": 3, "tokens": 7}]',
        "1.000000000000000000e+02\n1.024000000000000000e+03\n7.000000000000000000e+00\n",  # np.savetxt
        "id length\n0 100\n1 1024\n2 7\n",
        "# id length\n0 100\n1 1024\n2 7\n",
        "# 3 documents\n100\n# and now a long one\n1K\n7\n",
        "100 1024 7\n",
        "name length\na.txt 100\nb.txt 1024\nc.txt 7\n",
        'text,len\n# Heading,100\n"two\n# lines\n\n3,4",1024\na|b,7\n',
        'text\tlen\n"never closed\t100\nb\t1024\nc\t7\n',
        "id,len\n1,100\n2,1024\n3,7\nGrand Total,1131\n",
        "length,id\n100,1\n1024,2\n7,3\n",
        "length,doc_index\n100,1\n1024,2\n7,3\n",
        '{"corpus": "x", "train": [100, 1024, 7]}',
        "[[100], [1024], [7]]",  # a pandas column's values
        ",0\n0,100\n1,1024\n2,7\n",  # a pandas Series
        '{"0":100,"1":1024,"2":7}',
        '{"length": 100}\n\n{"length": 1024} \n{"length": 7}\n\n',
        '{"seq_lens": [100, 1024]}\n{"seq_lens": [7]}\n',
    ],
)
def test_files_of_documents(tmp_path, content):
    (file := tmp_path / "my lengths.txt").write_text(content, encoding="utf-8-sig")
    assert read("documents", str(file)) == read("documents", [100, 1024, 7]) == read("documents", "100 1k 7")


@pytest.mark.parametrize(
    ("content", "match"),
    [
        ("a,b\n1,2\n3,4\n", "Say which holds"),
        ("100\n1,024\n", "thousands separators"),
        ("id,filename,words\n1,77,2\n2,78,3\n", "Say which holds"),
        ("length,count\n10,500\n900,2\n", "histogram"),
        ("5\n-3\n", "line 2: '-3'"),
        ("len\n5\n1.024\n", "line 3: .* ambiguous"),
        ("id,len\n1,5\n2,many\n", "line 3"),
        ("\n", "holds no lengths"),
        ("[5, null]", "entry 2"),
        ("seq_len,num_docs\n10,500\n900,2\n", "histogram"),
        ("长度,数量\n10,500\n900,2\n", "histogram"),
        ("length,proportion\n10,0.9\n900,0.1\n", "histogram"),
        ('{"512": 9, "64": 1}', "Say which holds"),
        ('{"input_ids": [101, 2023, 102]}\n{"input_ids": [101, 102]}\n', "ids or offsets"),
        ('{"tokens": [101, 2023, 102]}', "ids or offsets"),
        ('{"cu_seqlens": [0, 40, 44, 64]}', "ids or offsets"),
        ('{"text": [101, 2023, 102]}\n{"text": [101, 102]}\n', "ids or offsets"),
        ('{"doc_offsets": [0, 40, 44, 64]}', "ids or offsets"),
        ('{"data": {"512": 9, "64": 1}}', "ids or offsets"),
        ("length,total_tokens\n10,500\n900,1800\n", "Say which holds"),
        ("[[101, 2023], [101, 102]]", "entry 1"),
        ("1 512\n2 300\n", "'1 512' on line 1: no header"),
        ("512 tokens\n300\n77\n", "'512 tokens' on line 1"),
        ("length\nn/a\n300\n77\n", "'n/a' on line 2"),
        ("length\n5\n#DIV/0!\n77\n", "'#DIV/0!' on line 3"),
        ("nan\n300\n77\n", "'nan' on line 1"),
        ("id,len\n1,5\n2,1,024\n", "'2,1,024' on line 3"),
        ('{"len": 5}\n{"len": 6\n', "not JSON"),
    ],
)
def test_files_of_documents_that_would_be_a_guess(tmp_path, content, match):
    (file := tmp_path / "lengths.csv").write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=match):
        read("documents", file)


def test_what_was_read_and_left_out_is_shown(tmp_path, capsys):
    (file := tmp_path / "a.csv").write_text("语料\n标题,长度\n朱镕基,3000\n空,0\n镕,77\n合计,3077\n", encoding="gbk")
    said = (
        f"Read 2 documents, of 77 to 3,000 tokens, from column '长度' of {file}, "
        "leaving out 2 lines: ['语料', '合计,3077'], without 1 of length 0."
    )
    assert escape(said) in spkit.Run("study", out_dir=tmp_path / "run", documents=file)._repr_html_()
    for ranks in ("--world-size=2", "--nodes=1x2"):
        assert main(["plan", "--model=qwen2.5-7b", "--seq-len=4k", ranks, f"--documents={file}"]) == 0
        assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "said"),
    [("length\n512 300\n128\n", "spaces for thousands"), ("a,len\nx,5\ny,6\nAll,11\n", "sum of the others")],
)
def test_a_doubtful_reading_is_pointed_out(tmp_path, content, said):
    (file := tmp_path / "lengths.csv").write_text(content)
    assert said in read("documents", file)[0].summary


def test_documents_as_an_axis_and_their_packs(tmp_path):
    (file := tmp_path / "two.csv").write_text("a,b\n1,20\n3,40\n")
    none, short, named = read("documents", [None, [3, 5], f"{file}:b"])
    assert none is None and named.lengths == (20, 40)
    bounds = short.pack(101, seed=1)
    assert (
        bounds[-1] == 101 and set(np.diff(bounds)[:-1]) == {3, 5} and bounds == short.pack(101, 1) != short.pack(101, 2)
    )


def test_errors_name_the_cause(tmp_path):
    assert spkit.Problem.of("gpt2", 8, 2, dtype="BF16").dtype == "bfloat16"
    with pytest.raises(ValueError, match="entry 70000 is 3, after 69999") as caught:
        spkit.Problem.of("gpt2", 100_000, 2, cu_seqlens=[*range(70_000), 3, *range(70_001, 100_001)])
    assert len(str(caught.value)) < 200
    (file := tmp_path / "chip.json").write_text('{"chip": "310p", "ranks": Infinity, "worked": [], "failed": []}')
    with pytest.raises(ValueError, match="is not a file from"):
        read("chip", file)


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
