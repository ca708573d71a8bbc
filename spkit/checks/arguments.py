"""The arguments with which a user's module is called, in any structure."""

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from spkit.checks.copies import deep_copy
from spkit.oracle.comparison import Part
from spkit.oracle.leaves import leaves


class Arguments(NamedTuple):
    """Of one call. Each tensor in them is known as the part that its gradient is."""

    by_position: tuple[Any, ...]
    by_name: dict[str, Any]

    @classmethod
    def of(cls, given: Any) -> "Arguments":
        if isinstance(given, Mapping):
            return cls((), dict(given))
        return cls(tuple(given) if isinstance(given, tuple | list) else (given,), {})

    @property
    def by_key(self) -> dict[str, Any]:
        return {str(key): x for key, x in chain(enumerate(self.by_position), self.by_name.items())}

    @property
    def tensors(self) -> dict[Part, Tensor]:
        found: dict[int, tuple[Part, Tensor]] = {}  # one that is passed twice is one input
        for key, argument in self.by_key.items():
            for path, leaf in leaves(argument, f"input {key}"):
                if isinstance(leaf, Tensor):
                    found.setdefault(id(leaf), (Part("gradient", path), leaf))
        return dict(found.values())

    def with_tensors(self, new: Mapping[Part, Tensor]) -> "Arguments":
        return deep_copy(self, {id(x): new[part] for part, x in self.tensors.items()})

    def apart(self, keys: Collection[int | str]) -> "Arguments":
        """Those arguments share no tensor with the others, so ids may be cut and the same ids as labels stay whole."""
        by_key = self.by_key | deep_copy({str(key): self.by_key.get(str(key)) for key in keys}, {})
        by_position = tuple(by_key[str(index)] for index in range(len(self.by_position)))
        return Arguments(by_position, {name: by_key[name] for name in self.by_name})

    def pass_to(self, module: Callable[..., Any]) -> Any:
        return module(*self.by_position, **self.by_name)
