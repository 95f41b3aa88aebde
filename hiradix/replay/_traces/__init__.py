"""Reads trace files, and turns their records into requests."""
