"""Tokens and page handles: the radix tree and its eviction order. No torch, no bytes."""
