"""Adapters to host programs. They hold no cache logic."""
