"""The host's end of a copy: pinned memory, and what the machine can give."""
