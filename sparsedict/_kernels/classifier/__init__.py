"""Kernels of the sparse linear classifier."""
