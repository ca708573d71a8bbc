"""Watching collectives from outside: what a rank hands to torch.distributed, and what its sockets carry."""
