"""The records that the other folders pass to each other, and the checks on what goes into them."""
