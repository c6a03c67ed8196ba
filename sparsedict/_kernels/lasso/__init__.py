"""The active-set lasso solver: its factorization, candidate scans and optimality certificate."""
