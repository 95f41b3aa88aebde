"""Carries out copy plans: it moves bytes between the device and the host."""
