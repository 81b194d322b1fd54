"""The names of a checkpoint's tensors, and what its writer says in its config. Nothing here holds a module."""
