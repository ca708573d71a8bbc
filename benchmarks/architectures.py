"""Is spkit.hf right, or does it refuse, on every causal and masked language model of the installed transformers?

    python benchmarks/architectures.py [NAME ...] [--out runs/architectures.jsonl]

Each architecture is built tiny, with random weights. Its logits and gradients on 3 ranks are compared with the
unsharded model's, on a right-padded, a left-padded and a packed batch. Those in the file already are not run again.
"""

import argparse
import copy
import json
import warnings
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import torch
import transformers
from tiny_models import HEADS, build, shrunk_configs

import spkit
from spkit import hf

WORLD_SIZE, SEQ_LEN, PADS, DOCUMENTS = 3, 17, 6, (6, 1, 10)
LIMIT = 1e-3  # of an error over the largest right value. The summary shows how far below it the right models are.
NOISES = (0.1, 0.003)
WORST_FIRST = ("crashed", "wrong", "refused", "right")


def batches(config):
    text = config.get_text_config()
    ids = torch.randint(8, 60, (2, SEQ_LEN), generator=torch.Generator().manual_seed(0))
    right = torch.ones_like(ids)
    right[1, -PADS:] = 0
    padded = {
        name: {"input_ids": ids.where(mask > 0, getattr(text, "pad_token_id", None) or 0), "attention_mask": mask}
        for name, mask in {"right-padded": right, "left-padded": right.flip(1)}.items()
    }
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])
    return padded | {"packed": {"input_ids": ids[:1], "position_ids": positions[None]}}


def run_backward(model, logits):
    """From a loss that weighs each logit differently."""
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    model.zero_grad()
    (logits * weights).sum().backward()


def gradients(model):
    return torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in model.parameters()])


def unsharded(model, batch):
    """Packed documents are run one at a time, since only some models would keep them apart."""
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    lengths = DOCUMENTS if "position_ids" in batch else SEQ_LEN
    pieces = [dict(zip(batch, piece)) for piece in zip(*(x.split(lengths, 1) for x in batch.values()))]
    logits = torch.cat([model(**piece, use_cache=False).logits for piece in pieces], 1)[real]
    run_backward(model, logits)
    return logits.detach(), gradients(model)


def sharded(head, config, noise):
    """On each rank. By batch, the logits and gradients, or the words of the refusal."""
    quiet()
    model, found = build(head, config, noise), {}
    with hf.parallelize(model):
        for name, whole in batches(config).items():
            try:
                batch = hf.shard_batch(**whole)
                shard = model(**batch.inputs).logits
            except spkit.Unsupported as refusal:
                found[name] = str(refusal)
                continue
            # spkit.all_gather's backward adds up the ranks' gradients, so this loss counts once for each rank.
            logits = spkit.all_gather(shard[0], batch.layout.padding.seq_len)
            run_backward(model, logits)
            hf.sum_gradients(model)
            found[name] = logits.detach(), gradients(model) / WORLD_SIZE
    return found


def error_of(found, expected):
    return float(torch.stack([(x - right).abs().max() / right.abs().max() for x, right in zip(found, expected)]).max())


def judge(by_rank, expected):
    if isinstance(by_rank[0], str):
        return {"status": "refused", "reason": by_rank[0]}
    errors = [error_of(found, expected) for found in by_rank]
    return {"status": "right" if all(error <= LIMIT for error in errors) else "wrong", "error": max(errors)}


def steady_model(head, config):
    """The first whose unsharded results hardly move when its weights are rounded anew. No other can be judged."""
    batch = batches(config)["right-padded"]
    for noise in NOISES:
        model = build(head, config, noise)
        nudged = copy.deepcopy(model)
        for parameter in nudged.parameters():
            parameter.data *= 1 + torch.finfo().eps * torch.randn_like(parameter)
        if error_of(unsharded(nudged, batch), unsharded(model, batch)) < LIMIT / 10:
            return model, noise
    raise ArithmeticError("Even unsharded, rounding decides its results.")


def survey(head, kind, ranks):
    reason = ""
    for make_config in shrunk_configs(kind):
        try:
            model, noise = steady_model(head, config := make_config())
            break
        except Exception as error:
            reason = reason or last_line(error)
    else:
        return {"status": "not built", "reason": reason}

    try:
        hf.parallelize(model).undo()  # most refusals need no ranks
        by_rank = ranks.run(sharded, head, config, noise)
        expected = {name: unsharded(model, batch) for name, batch in batches(config).items()}
    except spkit.Unsupported as refusal:
        return {"status": "refused", "reason": str(refusal)}
    except Exception as error:
        return {"status": "crashed", "reason": last_line(error)}
    by_batch = {name: judge([found[name] for found in by_rank], right) for name, right in expected.items()}
    worst = min(by_batch.values(), key=lambda found: WORST_FIRST.index(found["status"]))
    error = max(found.get("error", 0) for found in by_batch.values())
    return worst | {"error": error, "batches": {name: found["status"] for name, found in by_batch.items()}}


def last_line(error):
    line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {line[:200]}"


def quiet():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], metavar="NAME", help="model types, such as llama or 'qwen*'")
    parser.add_argument("--out", type=Path, default=Path("runs/architectures.jsonl"), help="a line for each model")
    args = parser.parse_args()
    version = transformers.__version__
    wanted = [
        (head, kind) for head, kinds in HEADS.items() for kind in kinds if any(fnmatch(kind, n) for n in args.names)
    ]
    if not wanted:
        parser.error(f"transformers {version} has no language model named {' or '.join(args.names)}")

    quiet()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with spkit.Ranks(WORLD_SIZE, timeout=300) as ranks, args.out.open("a+") as out:
        out.seek(0)
        rows = {(row["head"], row["kind"]): row for row in map(json.loads, out) if row["version"] == version}
        resumed = len(rows.keys() & wanted)
        for head, kind in wanted:
            if (head, kind) not in rows:
                row = rows[head, kind] = {"head": head, "kind": kind, "version": version} | survey(head, kind, ranks)
                print(json.dumps(row), file=out, flush=True)
                print(f"{kind:28} {head:22} {row['status']:10} {row.get('reason') or row['error']}", flush=True)

    found = [rows[key] for key in wanted]
    counts = Counter(row["status"] for row in found)
    summary = ", ".join(f"{counts[status]} {status}" for status in (*reversed(WORST_FIRST), "not built"))
    print(f"transformers {version}: {summary}. Of those, {resumed} were read from {args.out}.")
    if counts["right"]:
        print(
            f"The right ones are off by at most {max(row['error'] for row in found if row['status'] == 'right'):.1e}."
        )
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    raise SystemExit(main())
