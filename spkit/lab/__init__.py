"""The measuring bench: parameters in, a judged table out."""
