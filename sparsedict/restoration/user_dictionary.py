"""The dictionary stage with a user-specified dictionary."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..learning.limits import check_atom_count
from ..models.dictionary import Dictionary, as_dictionary
from ..patches.grid import Grid
from ..patches.shapes import GRAY_AND_RGB, infer_patch_shape
from .dictionary_stage import denoise_patches
from .limits import check_patch_value_count


class UserDictionary:
    """The centered atoms of `dictionary`, validated against `array_shape` with channels last."""

    def __init__(self, dictionary: ArrayLike | Dictionary, array_shape: tuple[int, ...]) -> None:
        D = as_dictionary(dictionary)
        _checks.check_real_array(D.atoms, "dictionary")
        check_atom_count(D.n_atoms, "the number of atoms of dictionary")
        atoms, ndim = D.pixel_atoms, len(array_shape) - 1
        check_patch_value_count(atoms.shape[1])
        if D.intercept is not None:
            # The atoms were learned on patches minus the intercept, so the intercept is an additional atom.
            atoms = np.vstack([atoms, D.intercept])
        self.patch_shape = D.preprocessing.patch_shape or _infer_square_patch(
            atoms.shape[1], ndim, array_shape[-1]
        )
        if len(self.patch_shape) != ndim:
            raise ValueError(
                f"dictionary has patches of shape {self.patch_shape}, but array has {ndim} spatial axes"
            )
        Grid(array_shape, self.patch_shape)  # raises if the patch is larger than the array
        atoms = atoms.astype(np.float32).reshape(len(atoms), math.prod(self.patch_shape), -1)
        self.atoms = atoms - atoms.mean(axis=1, keepdims=True)

    def denoise_components(
        self,
        components: np.ndarray,
        channel_sigmas: dict[int, float],
        channel_transform: np.ndarray,
        n_threads: int,
    ) -> np.ndarray:
        """Return the initial estimate of `components` = ``channel_transform @ (channels / sigmas)``.

        If the atoms have all channels in `channel_sigmas`, the components are coded jointly. Otherwise each
        component is coded separately, on grayscale atoms.
        """
        if len(channel_sigmas) == 1 or max(channel_sigmas) >= self.atoms.shape[2]:
            D = Dictionary(self.atoms.mean(axis=2))
            return np.stack([denoise_patches(plane, self.patch_shape, D, n_threads) for plane in components])
        relative_sigmas = np.array([*channel_sigmas.values()]) / max(channel_sigmas.values())
        component_atoms = (self.atoms[:, :, list(channel_sigmas)] / relative_sigmas) @ channel_transform.T
        component_atoms = component_atoms.transpose(0, 2, 1).reshape(len(self.atoms), -1)
        # The components form an additional patch axis. Only the mean of the whole patch is subtracted, so
        # `mean_atoms` are added to represent the differences between the components' means.
        n_components = len(channel_transform)
        mean_atoms = np.repeat(np.eye(n_components) - 1 / n_components, math.prod(self.patch_shape), axis=1)
        D = Dictionary(np.vstack([component_atoms, mean_atoms]).astype(np.float32))
        return denoise_patches(components, (n_components, *self.patch_shape), D, n_threads)


def _infer_square_patch(n_features: int, ndim: int, n_channels: int) -> tuple[int, ...]:
    """Return the shape with `ndim` equal sides and `n_features` values, in 1, 3 or `n_channels` channels."""
    if patch_shape := infer_patch_shape(n_features, ndim, (*GRAY_AND_RGB, n_channels)):
        return patch_shape.size
    raise ValueError(
        f"dictionary has {n_features} features, which are not a square gray or color patch with {ndim} axes; "
        "specify a Dictionary whose preprocessing has a patch_shape"
    )
