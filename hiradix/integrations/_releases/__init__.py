"""Follows the servers' releases: what hiradix uses of each, and what a new one has changed."""
