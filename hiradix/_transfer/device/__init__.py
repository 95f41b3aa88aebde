"""The device's end of a copy: the pools, their streams, and the CUDA extension."""
