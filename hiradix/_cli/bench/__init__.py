"""Measures the copy path, for `hiradix bench` and `hiradix doctor`."""
