"""Random numbers that leave the caller's alone. An accelerator has a generator of its own, beside the CPU's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def forked_random_numbers(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def seeded_random_numbers(seed: int, device: torch.device) -> Iterator[None]:
    with forked_random_numbers(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
