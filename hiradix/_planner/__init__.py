"""Every decision, and no byte: it imports no torch, emits copy plans and takes their results."""
