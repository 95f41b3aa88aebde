"""The one sequence of planner calls for each owner of device pages."""
