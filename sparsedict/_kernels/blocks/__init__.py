"""The block solver of the group, joint and complex lasso.

A problem is a real matrix of signals ("columns") that share their support. Its coefficients form a matrix
with one row per atom and one column per signal, and the penalty is a weighted sum of the Frobenius norms of
blocks of consecutive rows. The signals have unit Frobenius norm, and each block of atoms has a spectral norm
of at most 1.
"""
