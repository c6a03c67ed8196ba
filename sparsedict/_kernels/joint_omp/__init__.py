"""Simultaneous order-recursive matching pursuit, for groups of real or complex signals.

The signals of a group share one support, and hence one orthonormal basis and one Cholesky factor. An atom's
gain, the decrease of the group's squared error, is Σ c²/orthogonal_sq_norm over the correlations c of the
atom with the group's residuals. Each group is normalized to a unit Frobenius norm.

A complex problem is solved in its real embedding, with interleaved real and imaginary parts. `n_parts` is
then 2, and otherwise 1. Each complex signal, atom and basis vector v has two consecutive embedded rows, v and
i·v. The products of both rows with an atom d determine the complex inner product, so correlations need only
one column per atom, and the squared modulus is the same sum of squares as in a real group.

`gram` derives the products of a new basis vector with all atoms from the Gram matrix, and `batched` computes
them by a matrix product.
"""
