"""Kernels for dictionary updates and for regression on sparse codes."""
