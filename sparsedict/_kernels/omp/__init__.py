"""Order-recursive orthogonal matching pursuit: each step adds the atom that most reduces the residual.

For every atom, the solvers track the correlation c with the residual, and `orthogonal_sq_norm`, the squared
norm of the atom's component orthogonal to the support. The atom's gain, the decrease of the squared error, is
c²/orthogonal_sq_norm. A step needs the products of the new orthonormal basis vector with all atoms: `gram`
derives them from the Gram matrix, and `batched` computes a matrix product.
"""
