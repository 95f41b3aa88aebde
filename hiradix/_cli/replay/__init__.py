"""`hiradix replay`, which predicts hit rates from a trace."""
