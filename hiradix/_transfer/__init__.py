"""Carries out copy plans: host memory, the copy engines, and agreement between ranks."""
