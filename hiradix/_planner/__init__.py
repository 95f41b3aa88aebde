"""Decides what is kept where. It imports no torch and moves no bytes. Start at planner.py."""
