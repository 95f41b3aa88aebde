"""What passes between the planner and the code that moves bytes. All of it can be pickled."""
