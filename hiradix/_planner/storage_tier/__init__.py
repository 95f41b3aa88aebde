"""The planner's side of the storage tier: what to fetch, and what to save."""
