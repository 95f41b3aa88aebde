"""`hiradix demo`, which serves a real model from each tier and compares the answers."""
