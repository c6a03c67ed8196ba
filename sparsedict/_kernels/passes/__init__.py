"""Quantized correlation passes over a large dictionary, for working-set selection and static screening."""
