"""Are a model's sizes, as spkit reads them from its config, right or withheld?

    python benchmarks/configs.py [FOLDER ...] [--out runs/configs.jsonl]

It takes transformers' default config of every causal language model, and the configs in each FOLDER. Each is built
on the meta device, and a forward pass there fills its cache. Those in the file already are not built again.
"Not built" is a config that spkit accepts and transformers cannot build, so that nothing judges it.
"""

import argparse
import json
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from spkit import load_model
from spkit.models.gaps import MOST_TOWER_PARAMETERS

LIMIT = 0.01  # of the error in the language model's parameters, and in the cache at each of SEQ_LENS
STATE_LIMIT = 0.25  # for a recurrent layer's state, since spkit leaves out its convolution's few tokens
SEQ_LENS = (2**10, 2**20)
TOKENS = 13  # no head has that size, so a tensor's shape shows whether it grows with the tokens
TOWER = re.compile("vision|visual|image|audio|whisper|adapt|projector")  # in a module's name
STATUSES = ("right", "withheld", "refused", "not built", "wrong")


def build(path):
    """Of the class that the config names, which has the towers, or else of its causal language model."""
    config = transformers.CONFIG_MAPPING[json.loads(path.read_bytes())["model_type"]].from_pretrained(path)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    make = named._from_config if named else transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        return make(config, dtype=torch.bfloat16).eval()


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def cache_of(real):
    """For each layer: the elements that a token adds, the most tokens that it keeps, and the elements of its state."""
    if real.config.get_text_config() is not real.config:
        real = real.get_decoder()  # the code around it looks at the tokens' values
    with torch.no_grad():
        cache = real(input_ids=torch.ones(1, TOKENS, dtype=torch.long, device="meta"), use_cache=True).past_key_values
    layers = []
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        tensors = [x for x in tensors_in(vars(layer)) if x.ndim > 1]
        layers.append(
            {
                "per_token": sum(x.numel() // TOKENS for x in tensors if TOKENS in x.shape),
                "window": getattr(layer, "sliding_window", None),
                "state": sum(x.numel() for x in tensors if TOKENS not in x.shape),
            }
        )
    return layers


def measure(path):
    try:
        real = build(path)
    except Exception as error:
        return {"not_built": last_line(error)}
    by_module = Counter()
    for name, weight in real.named_parameters():
        by_module[".".join(name.split(".")[:2])] += weight.numel()
    try:
        return {"parameters": by_module, "cache": cache_of(real)}
    except Exception as error:
        return {"parameters": by_module, "no_cache": last_line(error)}


def judge(path, built):
    try:
        model = load_model(path)
    except ValueError as error:
        return "refused", str(error).replace(str(path), "it")
    if model.lacking:  # the planner refuses it
        return "refused", model.lacking.replace(str(path), "it")
    if "not_built" in built:
        return ("withheld", model.unsettled[0]) if model.unsettled else ("not built", built["not_built"])

    towers = sum(count for name, count in built["parameters"].items() if TOWER.search(name))
    errors = {"parameters": model.parameters / (sum(built["parameters"].values()) - towers) - 1}
    too_much_left_out = towers > MOST_TOWER_PARAMETERS
    if is_cache_known(built):
        errors |= {f"cache at {n:,}": model.cache_elements(n) / cache_elements(built, n) - 1 for n in SEQ_LENS}
        if state := sum(layer["state"] for layer in built["cache"]):
            too_much_left_out |= abs(model.state_elements / state - 1) > STATE_LIMIT
    words = ", ".join(f"{name} {error:+.2%}" for name, error in errors.items())
    words += "" if is_cache_known(built) else ", the cache was not compared"
    words += f", towers of {towers / 1e9:.2f}B left out" if towers else ""

    if not model.unsettled:
        return "wrong" if too_much_left_out or max(map(abs, errors.values())) > LIMIT else "right", words
    if model.is_lower_bound:
        return "wrong" if max(errors.values()) > LIMIT else "withheld", f"as a lower bound: {words}"
    return "withheld", words


def is_cache_known(built):
    """Where a layer keeps something else beside its tokens, a short pass cannot tell whether that grows too."""
    growing = [layer for layer in built.get("cache", ()) if layer["per_token"]]
    return bool(growing) and not any(layer["state"] for layer in growing)


def cache_elements(built, seq_len):
    return sum(layer["per_token"] * min(layer["window"] or seq_len, seq_len) for layer in built["cache"])


def write_defaults(folder):
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            transformers.CONFIG_MAPPING[kind]().to_json_file(folder / kind)
        except Exception as error:
            print(f"{kind} has no default config: {last_line(error)}")
    return sorted(folder.iterdir())


def last_line(error):
    line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {line[:200]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER", help="with a .json file for each model")
    parser.add_argument("--out", type=Path, default=Path("runs/configs.jsonl"), help="a line for each built model")
    args = parser.parse_args()
    groups = {str(folder): sorted(folder.glob("*.json")) for folder in args.folders}
    if empty := [name for name, paths in groups.items() if not paths]:
        parser.error(f"there is no .json file in {' or '.join(empty)}")

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    version, summary, any_wrong = transformers.__version__, [], False
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, args.out.open("a+") as out:
        out.seek(0)
        built = {row["config"]: row for row in map(json.loads, out) if row["version"] == version}
        groups[f"transformers {version}"] = write_defaults(Path(scratch))
        for group, paths in groups.items():
            counts, without_cache = Counter(), 0
            for path in paths:
                if (text := path.read_text(errors="replace")) not in built:
                    built[text] = {"name": path.name, "config": text, "version": version} | measure(path)
                    print(json.dumps(built[text]), file=out, flush=True)
                status, words = judge(path, built[text])
                print(f"{path.name:40} {status:10} {words}", flush=True)
                counts[status] += 1
                without_cache += status == "right" and not is_cache_known(built[text])
            tally = ", ".join(f"{counts[status]} {status}" for status in STATUSES)
            summary.append(f"{group}: {tally}. For {without_cache} of the right ones, the cache was not compared.")
            any_wrong |= bool(counts["wrong"])
    print(*summary, sep="\n")
    return any_wrong


if __name__ == "__main__":
    raise SystemExit(main())
