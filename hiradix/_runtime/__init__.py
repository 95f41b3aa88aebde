"""Joins a planner, its executors, a canary and the other ranks."""
