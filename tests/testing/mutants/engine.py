"""Bugs in the front end that SGLang uses."""

MUTANTS = {}
