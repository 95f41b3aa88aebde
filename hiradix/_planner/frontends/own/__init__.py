"""The planner calls of the library, where hiradix allocates the device pages."""
