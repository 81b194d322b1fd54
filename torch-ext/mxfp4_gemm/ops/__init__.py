"""The public functions. Each file takes one op from its signature to a `Problem`."""
