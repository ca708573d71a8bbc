"""Which of a module's tensors are cut, which are whole and which are neither, from its shapes at several lengths."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import chain

import torch

from spkit.checks.state import state_of
from spkit.checks.unsharded import NO_BACKWARD, ModuleUnderTest, Seen, Structure, with_key
from spkit.oracle.comparison import Part
from spkit.oracle.leaves import leaves
from spkit.text.display import count_text

Shapes = dict[Part, dict[int, torch.Size]]  # by length


def find_structure(under_test: ModuleUnderTest, seen: Mapping[int, Seen], dtype: torch.dtype, seed: int) -> Structure:
    """From what was seen at some lengths."""
    if len(seen) == 1:
        seen = {**seen, **_at_another_length(under_test, max(seen), dtype, seed)}
    shapes: Shapes = defaultdict(dict)
    for length, each in seen.items():
        for part, shape in each.shapes.items():
            shapes[part][length] = shape
    for part, x in state_of(under_test.module).items():
        if part in shapes:  # a cache may grow at the longest length alone
            shapes[part] = dict.fromkeys(seen, x.shape) | shapes[part]

    with_tokens = {part for part in shapes if all(under_test.has_tokens(x, n) for n, x in shapes[part].items())}
    left_out = {}
    if not under_test.cuts_itself:
        inputs = [part for part in shapes if part.kind == "gradient"]
        # No buffer is among them, since ranks may keep a cache whole.
        outputs = {part for part in with_tokens if part.kind == "output"}
        with_tokens = outputs | _sharded(under_test, inputs, with_tokens, seen)
        left_out = _neither_cut_nor_whole(shapes, with_tokens, seen.values())
    for length in sorted(seen, reverse=True):
        _require_an_output(under_test, seen[length], shapes, left_out)
    _require_losses(under_test, [part for part in shapes if part.kind == "output" and part not in with_tokens])

    differentiable = {part for each in seen.values() for part in each.differentiable}
    not_compared = [*left_out.values(), *chain(*(each.not_compared for each in seen.values()))]
    if differentiable.intersection(left_out):
        not_compared.append(NO_BACKWARD)
    not_tried = [*chain(*(each.not_tried for each in seen.values()))]
    not_tried += under_test.hidden_by_inputs(seen.values(), with_tokens)
    return Structure(
        with_tokens=frozenset(with_tokens.difference(left_out)),
        left_out=frozenset(left_out),
        changed=tuple(part for part in shapes if part.kind == "buffer" and part not in left_out),
        dtypes={part: dtype for each in seen.values() for part, dtype in each.dtypes.items()},
        differentiable=frozenset(differentiable.difference(left_out)),
        not_compared=tuple(dict.fromkeys(not_compared)),
        not_tried=tuple(dict.fromkeys(not_tried)),
        is_guessed=len(seen) == 1,
    )


def _at_another_length(under_test: ModuleUnderTest, seq_len: int, dtype: torch.dtype, seed: int) -> dict[int, Seen]:
    for length in under_test.other_lengths(seq_len):
        try:
            arguments = under_test.draw(length, dtype, seed)
            tensors = arguments.tensors.values()
            if under_test.cuts_itself or any(under_test.has_tokens(x.shape, length) for x in tensors):
                return {length: under_test.observe(under_test.in_dtype(dtype), arguments)}
        except Exception:  # the user's code need not take a length that they did not ask for
            continue
    return {}


def _neither_cut_nor_whole(shapes: Shapes, with_tokens: set[Part], seen: Collection[Seen]) -> dict[Part, str]:
    """The outputs and buffers of which nothing says how ranks should hold them, each in words."""
    left_out = {}
    for part, by_length in shapes.items():
        if part.kind == "gradient" or (part in with_tokens and len(by_length) > 1):
            continue
        if (path := _list_that_follows_the_length(part, seen)) is not None:
            left_out[part] = f"{Part('output', path)}, a list whose length follows S"
        elif len(set(by_length.values())) > 1:
            left_out[part] = f"{part}, whose shape follows S in a way that spkit cannot cut"
    return left_out


def _list_that_follows_the_length(part: Part, seen: Collection[Seen]) -> str | None:
    """The path of one that holds this output. A rank's entry 0 is then not the unsharded entry 0."""
    lengths = defaultdict(set)
    for each in seen:
        for path, length in each.list_lengths.items():
            if part.kind == "output" and part.name.startswith(f"{path}["):
                lengths[path].add(length)
    return next((path for path in lengths if len(lengths[path]) > 1), None)


def _require_an_output(under_test: ModuleUnderTest, seen: Seen, shapes: Shapes, left_out: Mapping[Part, str]) -> None:
    """One that can be judged, and from which backward can start."""
    outputs = [part for part in seen.dtypes if part.kind == "output"]
    outputs = [part for part in outputs if part in seen.differentiable or not under_test.backward]
    if all(part in left_out for part in outputs):
        part, by_length = outputs[0], shapes[outputs[0]]
        without_tokens = [n for n, shape in by_length.items() if not under_test.has_tokens(shape, n)]
        length = max(without_tokens or by_length)
        raise ValueError(
            f"The module must return tokens along dim={under_test.dim}, or a scalar loss, but {part} is "
            f"{list(by_length[length])} for {count_text(length, 'token')}. spkit cannot judge {left_out[part]}."
        )


def _require_losses(under_test: ModuleUnderTest, without_tokens: list[Part]) -> None:
    if under_test.loss and not without_tokens:
        raise ValueError("loss says how to read an output without tokens, and the module returns none.")
    for key in under_test.loss if isinstance(under_test.loss, Mapping) else ():
        if not with_key(without_tokens, key):
            known = ", ".join(map(str, without_tokens))
            raise ValueError(f"loss: no output without tokens has the key {key!r}. The module returns {known}.")


def _sharded(
    under_test: ModuleUnderTest, inputs: list[Part], with_tokens: set[Part], seen: Mapping[int, Seen]
) -> set[Part]:
    def given(length: int) -> str:
        return ", ".join(f"{part.name} is {list(x)}" for part, x in seen[length].shapes.items() if part in inputs)

    def rule(length: int) -> str:
        return f"{length} tokens along dim={under_test.dim}, but {given(length) or 'it gave no tensor'}"

    def length_at_fault(parts: Collection[Part]) -> int:
        """The longest of those at which the fewest of them have tokens."""
        counts = {
            length: sum(under_test.has_tokens(x, length) for part, x in each.shapes.items() if part in parts)
            for length, each in seen.items()
        }
        return min(counts, key=lambda length: (counts[length], -length))

    if under_test.sharded_inputs is None:
        sharded = with_tokens.intersection(inputs)
        if not sharded:
            length = length_at_fault(inputs)
            raise ValueError(f"inputs({length}) must give a tensor with {rule(length)}.")
        if len(seen) == 1 and len(inputs) > len(sharded):
            shapes = given(max(seen))
            raise ValueError(f"With one length, spkit cannot tell which inputs to cut: {shapes}. Pass sharded_inputs.")
        return sharded
    sharded, arguments = set(), seen[max(seen)].arguments
    for key in under_test.sharded_inputs:
        its_own = {id(leaf) for _, leaf in leaves(arguments.by_key.get(str(key)))}
        named = {part for part, x in arguments.tensors.items() if id(x) in its_own}
        if not named and str(key) in arguments.by_key:
            raise ValueError(f"sharded_inputs: input {key} holds no tensor, and spkit cuts only those.")
        if not named or not named <= with_tokens:
            raise ValueError(f"sharded_inputs: input {key} must have {rule(length_at_fault(named))}.")
        sharded |= named
    return sharded
