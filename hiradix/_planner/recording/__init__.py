"""The parts of a recorded trace. `docs/recording.md` has its format."""
