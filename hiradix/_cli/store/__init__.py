"""`hiradix store`, which shows and deletes what a store holds."""
