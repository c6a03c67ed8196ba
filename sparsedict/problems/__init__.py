"""Signals, penalties, constraints, results and the reference certificate, in plain NumPy."""
