"""One-line bugs that the stress machine must find, by area and name."""

from mutants import bytes_moved, engine, host_only, own, planner

MUTANTS = planner.MUTANTS | own.MUTANTS | engine.MUTANTS | host_only.MUTANTS | bytes_moved.MUTANTS
