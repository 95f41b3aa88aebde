"""A rank's side of the storage tier: the stores, the objects' format, and the threads."""
