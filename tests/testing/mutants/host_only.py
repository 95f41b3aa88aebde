"""Bugs in the front end that vLLM uses."""

MUTANTS = {}
