"""Base classes of the transformers from signals to codes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_array

from .. import _checks
from .._arrays import as_readonly
from ..models.dictionary import Dictionary
from ..models.protocol import RowModel
from ..problems.encoding import Encoding, warn_unconverged
from ._validation import (
    FLOAT_DTYPES,
    is_complex_input,
    iterate_dense_blocks,
    resolve_thread_count,
    validate_inference_signals,
    validate_signals,
)


class CodingTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A transformer that encodes with the model that a subclass's `_get_model` returns."""

    sparse_output: bool
    n_threads: int | None
    n_jobs: int | None
    allow_nan = False

    def _get_model(self) -> RowModel:
        raise NotImplementedError

    def _get_coder_options(self, model: Any) -> dict[str, Any]:
        return {}

    def _get_fitted_attribute(self, name: str) -> Any:
        if name not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet; call fit first")
        return vars(self)[name]

    def _find_observed_mask(self, rows: np.ndarray) -> np.ndarray | None:
        if _checks.check_bool(self.allow_nan, "allow_nan") and (is_missing := np.isnan(rows)).any():
            return ~is_missing
        return None

    def _encode_block(self, model: RowModel, rows: np.ndarray) -> Encoding:
        n_threads = resolve_thread_count(self.n_threads, self.n_jobs)
        coder_options = self._get_coder_options(model)
        return model.encode_without_warning(
            rows, n_threads, observed=self._find_observed_mask(rows), **coder_options
        )

    def _iter_signal_blocks(self, model: RowModel, signals: Any) -> Iterator[np.ndarray]:
        """Yield dense blocks of `signals` that split no group of jointly coded signals."""
        group_size = self._get_coder_options(model).get("group_size", getattr(model, "group_size", None))
        return iterate_dense_blocks(signals, group_size)

    def transform(self, X: ArrayLike) -> Any:
        """Encode the rows of X, after applying the model's preprocessing.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_signals, n_features)
            The signals. Sparse rows are densified one block at a time.

        Returns
        -------
        ndarray of shape (n_signals, n_components)
            The codes; with `sparse_output`, a csr_array.
        """
        model = self._get_model()
        signals = validate_inference_signals(self, X, allow_complex=True)
        encoding = Encoding.concatenate(
            [self._encode_block(model, rows) for rows in self._iter_signal_blocks(model, signals)]
        )
        warn_unconverged(encoding.converged)
        dtype = _checks.get_working_dtype(signals.dtype)
        if encoding.codes.dtype.kind == "c":
            dtype = _checks.get_working_dtype(dtype, _checks.COMPLEX64)
        codes = encoding.codes.astype(dtype, copy=False)
        return codes if _checks.check_bool(self.sparse_output, "sparse_output") else codes.toarray()

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Reconstruct signals from the codes X.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_signals, n_components)
            Codes.

        Returns
        -------
        ndarray of shape (n_signals, n_features)
            ``X @ components_``, plus any `intercept_`. Codes do not include the means and norms that a
            model's preprocessing removes; the model's `encode` and `decode` preserve the means and norms.
        """
        atoms = self._get_model().pixel_atoms
        if is_complex_input(X):  # scikit-learn can validate only real arrays.
            codes = scipy.sparse.csr_array(X) if scipy.sparse.issparse(X) else np.asarray(X)
            check_array(abs(codes), accept_sparse="csr")
        else:
            codes = check_array(X, accept_sparse="csr", dtype=FLOAT_DTYPES)
        if codes.shape[1] != len(atoms):
            raise ValueError(f"X has {codes.shape[1]} columns, but the model has {len(atoms)} atoms")
        signals = np.asarray(codes @ atoms)
        if self.intercept_ is not None:
            signals += self.intercept_
        return signals

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Return the negative mean squared reconstruction error of X. Higher is better.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_signals, n_features)
            The signals.
        y : ignored
            Present for compatibility with scikit-learn's API.

        Returns
        -------
        float
            The negative mean of ``‖x − reconstruction‖²``, in the units of X, over its observed values.
        """
        model = self._get_model()
        signals = validate_inference_signals(self, X, allow_complex=True)
        squared_error = 0.0
        for rows in self._iter_signal_blocks(model, signals):
            residuals = rows - model.decode(self._encode_block(model, rows))
            squared_error += float(np.nansum(np.square(abs(residuals), dtype=np.float64)))
        return -squared_error / signals.shape[0]

    @property
    def intercept_(self) -> np.ndarray | None:
        """The vector that `transform` subtracts from each signal, or None."""
        return self._get_model().intercept

    @property
    def _n_features_out(self) -> int:
        return self._get_model().n_atoms

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.allow_nan
        return tags


class DictionaryTransformer(CodingTransformer):
    """A transformer whose model is one `Dictionary`."""

    dictionary_: Dictionary
    transform_alpha: float | None
    transform_n_nonzero_coefs: int | None
    positive_code: bool

    def _get_model(self) -> Dictionary:
        model: Dictionary = self._get_fitted_attribute("dictionary_")
        return model

    @property
    def components_(self) -> np.ndarray:
        """The atoms in the signal space. The array is read-only; assign `components_` to replace it."""
        return as_readonly(self._get_fitted_attribute("dictionary_").pixel_atoms)

    @components_.setter
    def components_(self, atoms: ArrayLike) -> None:
        self._set_atoms(_checks.check_matrix(atoms, "components_", allow_complex=True))

    def _set_atoms(self, atoms: np.ndarray) -> None:
        previous_model = vars(self).get("dictionary_") or self._make_unfitted_dictionary(atoms)
        if atoms.shape[1] != previous_model.pixel_atoms.shape[1]:
            raise ValueError(
                f"components_ must have {previous_model.pixel_atoms.shape[1]} columns, not {atoms.shape[1]}"
            )
        if previous_model.projection:
            raise ValueError(
                "components_ cannot be assigned after a projection, since encoding uses the projected "
                "atoms; fit again with projection=None"
            )
        self.dictionary_ = previous_model.replace(atoms=atoms, pixel_atoms=None)

    def _make_unfitted_dictionary(self, atoms: np.ndarray) -> Dictionary:
        """Return the model that supplies the preprocessing and coder options for `atoms` set before `fit`."""
        raise NotImplementedError

    def _get_coder_options(self, model: Dictionary) -> dict[str, Any]:
        coder_options: dict[str, Any] = {"positive": self.positive_code} if self.positive_code else {}
        if self.transform_alpha is not None:
            if self.transform_n_nonzero_coefs is not None:
                raise ValueError(
                    f"transform_alpha={self.transform_alpha} cannot be combined with "
                    f"transform_n_nonzero_coefs={self.transform_n_nonzero_coefs}; specify only one"
                )
            coder_options["alpha"] = self.transform_alpha
        elif self.transform_n_nonzero_coefs is not None:
            coder_options["n_nonzero"] = self.transform_n_nonzero_coefs
        elif model.alpha is None and model.n_nonzero is None:
            raise ValueError(
                "specify transform_alpha or transform_n_nonzero_coefs, or call fit to estimate alpha"
            )
        return coder_options

    def _validate_training_signals(
        self, X: ArrayLike, *, reset: bool = True
    ) -> tuple[Any, np.ndarray | None]:
        """Return the validated `X`, and its mask of observed values if any are missing."""
        signals = validate_signals(self, X, reset=reset)
        return signals, None if scipy.sparse.issparse(signals) else self._find_observed_mask(signals)
