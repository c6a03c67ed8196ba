"""Solvers for small dictionaries that use SIMD across signals: each vector lane processes one signal.

A signal that fails its verification is marked as unconverged, and passed to a fallback solver.
"""
