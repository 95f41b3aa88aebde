"""The canary, and the full check of the planner's records."""
