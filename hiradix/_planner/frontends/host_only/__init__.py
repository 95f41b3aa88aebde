"""The planner calls for a server that has a device cache of its own, as vLLM has."""
