import pickle

import h5py
import numpy as np
import pytest
import reference
import scipy.sparse
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import sparsedict as sd


@pytest.fixture(scope="module")
def digits():
    return load_digits(return_X_y=True)


def test_transform_minimizes_training_objective(patches):
    model = sd.DictionaryLearning(32, alpha=0.2, max_steps=5, sparse_output=True, random_state=0).fit(patches)
    np.testing.assert_array_equal(
        model.components_, sd.learn_dictionary(patches, 32, alpha=0.2, max_steps=5, random_state=0).atoms
    )
    codes = pickle.loads(pickle.dumps(model)).transform(patches[:50])
    assert scipy.sparse.issparse(codes)
    assert reference.compute_gap(patches[:50], model.components_, codes, 0.2).max() < 1e-4
    np.testing.assert_allclose(model.inverse_transform(codes), codes.toarray() @ model.components_, atol=1e-6)


def test_partial_fit_learns_and_weights_batches_by_size(patches):
    model = sd.DictionaryLearning(32, alpha=0.2, random_state=0)

    def compute_objective():
        return reference.compute_objective(
            patches[:500], model.components_, model.transform(patches[:500]), 0.2
        ).mean()

    model.partial_fit(patches[500:600])
    initial_objective = compute_objective()
    for batch in np.array_split(patches[600:], 20):
        model.partial_fit(batch)
    assert compute_objective() < 0.98 * initial_objective
    previous_atoms = model.components_
    update_sizes = [
        abs(
            pickle.loads(pickle.dumps(model)).partial_fit(patches[:n_rows]).components_ - previous_atoms
        ).sum()
        for n_rows in (2, 500)
    ]
    assert update_sizes[0] < update_sizes[1] / 10


def test_sparse_coder_transforms_without_fit(patches):
    coder = sd.SparseCoder(patches[:40], transform_n_nonzero_coefs=3)
    np.testing.assert_array_equal(
        coder.transform(patches[50:60]),
        sd.omp(patches[50:60], sd.Dictionary(patches[:40]), n_nonzero=3).codes.toarray(),
    )
    with pytest.raises(ValueError, match="cannot be combined"):
        coder.set_params(transform_alpha=0.1).transform(patches[:1])


@pytest.mark.parametrize(
    "learner",
    [
        sd.DictionaryLearning(max_steps=5, random_state=0),
        sd.HierarchicalDictionaryLearning(max_steps=3, random_state=0),
    ],
    ids=["dictionary", "hierarchy"],
)
def test_grid_search_runs_in_two_processes(digits, learner):
    pipeline = make_pipeline(learner, sd.SparseLinearClassifier(alpha=0.1, l2=0.1))
    search = GridSearchCV(
        pipeline,
        {f"{pipeline.steps[0][0]}__n_components": [4, 64]},
        cv=2,
        n_jobs=2,
        error_score="raise",
    )
    assert search.fit(digits[0][:600], digits[1][:600]).best_score_ > 0.8
    assert list(search.best_params_.values()) == [64]


@pytest.mark.parametrize("projection", [None, 40])
def test_representation_classifier_is_invariant_to_duplicate_samples(digits, projection):
    X, labels = digits[0], np.array(list("abcdefghij"))[digits[1]]
    original_model, duplicated_model = (
        sd.SparseRepresentationClassifier(projection=projection, random_state=0).fit(
            np.tile(X[:800], (n_copies, 1)), np.tile(labels[:800], n_copies)
        )
        for n_copies in (1, 2)
    )
    assert original_model.score(X[800:1100], labels[800:1100]) > 0.9
    np.testing.assert_array_equal(original_model.predict(X[800:1100]), duplicated_model.predict(X[800:1100]))


class ReadCountingDataset:
    """A dataset wrapper that records the number of rows in each read."""

    def __init__(self, dataset):
        self.dataset, self.shape, self.chunks, self.read_sizes = dataset, dataset.shape, None, []

    def __getitem__(self, rows):
        self.read_sizes.append(rows.stop - rows.start)
        return self.dataset[rows]


def test_classifier_streams_from_hdf5_in_few_passes(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("sparsedict.saddle.operators.BLOCK_ELEMENTS", 50_000)
    X = rng.standard_normal((600, 1000))
    y = X[:, :3].argmax(axis=1)
    exact_model = sd.SparseLinearClassifier(alpha=60).fit(X, y)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = X
        for refine, max_passes in (("none", 1), ("refit", 2), ("certify", 7)):
            dataset = ReadCountingDataset(file["x"])
            model = sd.SparseLinearClassifier(alpha=60, sketch_size=200, refine=refine, random_state=0).fit(
                dataset, y
            )
            assert sum(dataset.read_sizes) <= max_passes * len(X)
            assert max(dataset.read_sizes) == 50
            assert np.isnan(model.gap_).all() == (refine != "certify")
        np.testing.assert_allclose(model.coef_, exact_model.coef_, atol=1e-4)
        np.testing.assert_array_equal(model.predict(file["x"]), exact_model.predict(X))


def test_class_residuals_match_dense_reference(digits):
    X_train, labels, X = (
        reference.normalize_rows(digits[0][:200]),
        digits[1][:200],
        reference.normalize_rows(digits[0][200:230]),
    )
    W = reference.to_dense(sd.lasso(X, X_train, 0.05).codes)
    expected = [np.linalg.norm(X - (W * (labels == label)) @ X_train, axis=1) for label in range(10)]
    model = sd.SparseRepresentationClassifier(0.05).fit(X_train, labels)
    np.testing.assert_allclose(model.class_residuals(X), np.transpose(expected), atol=1e-5)
    assert not model.class_residuals(np.zeros((2, 64))).any()


def test_partial_fit_accepts_single_row_first_batch(patches):
    model = sd.DictionaryLearning(32, random_state=0)
    buffer = np.empty((1, 64), np.float32)
    for row in [1e-4 * patches[0], *patches[1:20]]:
        buffer[0] = row
        model.partial_fit(buffer)
    for batch in np.array_split(patches[20:], 30):
        model.partial_fit(batch)
    batch_model = sd.DictionaryLearning(32, max_steps=30, random_state=0).fit(patches)
    assert model.dictionary_.alpha == pytest.approx(batch_model.dictionary_.alpha, rel=0.05)
    assert model.score(patches) == pytest.approx(batch_model.score(patches), rel=0.1)
    alpha = batch_model.dictionary_.alpha
    assert batch_model.partial_fit(100 * patches[:1]).dictionary_.alpha == alpha


@pytest.mark.parametrize("should_fit", [False, True])
def test_sparse_coder_applies_stored_preprocessing(patches, should_fit):
    preprocessing = sd.Preprocessing(center=True, normalize=True)
    coder = sd.SparseCoder(sd.Dictionary(patches[:40], alpha=0.1, preprocessing=preprocessing))
    raw_signals = 50 * patches[50:80] + 100
    codes = (coder.fit(raw_signals) if should_fit else coder).transform(raw_signals)
    np.testing.assert_allclose(codes, sd.lasso(patches[50:80], patches[:40], 0.1).codes.toarray(), atol=1e-2)


def test_assigned_components_replace_atoms(patches):
    X = patches[:300]
    model = sd.DictionaryLearning(16, max_steps=5, random_state=0).fit(X)
    codes = model.transform(X)
    model.components_ = model.components_[::-1]
    assert np.linalg.norm(model.transform(X)[:, ::-1] - codes) < 0.02 * np.linalg.norm(codes)
    with pytest.raises(ValueError, match="read-only"):
        model.components_[0] = 0
    previous_atoms = model.components_
    assert (previous_atoms * model.partial_fit(X).components_).sum(axis=1).min() > 0.9
    with pytest.raises(ValueError, match="after a projection"):
        model.set_params(projection=32).fit(X).components_ = previous_atoms


def test_max_iter_score_and_n_jobs_follow_scikit_learn(patches):
    X = patches[:3000]
    model = sd.DictionaryLearning(16, max_iter=2, batch_size=500, n_jobs=-1, random_state=0).fit(X)
    assert (model.n_iter_, model.n_steps_) == (2, 12)
    residuals = X - model.inverse_transform(model.transform(X))
    assert model.score(X) == pytest.approx(-(residuals**2).sum(axis=1).mean(), rel=1e-4)
    with pytest.raises(ValueError, match="n_threads or n_jobs"):
        model.set_params(n_threads=1).transform(X)


def test_sparse_input_is_densified_in_blocks(patches, monkeypatch):
    monkeypatch.setattr("sparsedict.estimators._validation._ELEMENTS_PER_BLOCK", 64 * 7)
    X = np.maximum(patches[:30], 0)
    coder = sd.SparseCoder(patches[50:90], transform_alpha=0.1)
    np.testing.assert_allclose(coder.transform(scipy.sparse.csc_matrix(X)), coder.transform(X), atol=1e-3)


def test_nan_is_missing_only_if_allowed(patches, rng):
    observed = rng.random((300, 64)) < 0.7
    X = np.where(observed, patches[:300], np.nan)
    model = sd.DictionaryLearning(16, alpha=0.1, max_steps=3, allow_nan=True, random_state=0)
    codes = model.fit_transform(X)
    np.testing.assert_allclose(codes, sd.lasso(X, model.dictionary_, 0.1, observed=observed).codes.toarray())
    with pytest.raises(ValueError, match="NaN"):
        model.set_params(allow_nan=False).transform(X)


def test_representation_classifier_selects_alpha_by_class_geometry(digits, rng):
    assert sd.SparseRepresentationClassifier().fit(digits[0][:900], digits[1][:900]).alpha_ == 0.1
    # As with faces, each class is a subspace, and the angles between the subspaces are small.
    labels = np.arange(10).repeat(20)
    bases = rng.standard_normal((10, 80)) + 0.03 * rng.standard_normal((10, 10, 80))
    X = np.einsum("ik,ikj->ij", rng.standard_normal((200, 10)), bases[labels])
    model = sd.SparseRepresentationClassifier().fit(np.tile(X, (2, 1)), np.tile(labels, 2))
    assert model.alpha_ == 0.005


def test_sparse_coder_nnls_recovers_abundances(rng):
    spectra, abundances = rng.random((4, 30)), rng.dirichlet(np.ones(4), 20)
    coder = sd.SparseCoder(spectra, nnls=True)
    np.testing.assert_allclose(coder.transform(2 * abundances @ spectra), 2 * abundances, atol=1e-5)
    coder.set_params(sum_to_one=True)
    np.testing.assert_allclose(coder.transform(2 * abundances @ spectra).sum(axis=1), 1)
    with pytest.raises(ValueError, match="requires nnls"):
        coder.set_params(nnls=False).transform(spectra)


def test_sparse_coder_sets_missing_atom_values_to_zero():
    coder = sd.SparseCoder(allow_nan=True).fit([[1.0, np.nan], [2.0, 3.0]])
    np.testing.assert_array_equal(coder.components_, [[1, 0], [2, 3]])


@pytest.mark.parametrize("options", [{"method": "batch"}, {"method": "ksvd"}, {"projection": 2}], ids=str)
def test_partial_fit_is_unavailable_without_online_method(options):
    assert hasattr(sd.DictionaryLearning(), "partial_fit")
    assert not hasattr(sd.DictionaryLearning(**options), "partial_fit")


def test_partial_fit_promotes_atoms_for_float64_batch(patches):
    model = sd.DictionaryLearning(8, max_steps=2, random_state=0).fit(patches[:300])
    assert model.components_.dtype == np.float32
    assert model.partial_fit(patches[:300].astype(np.float64)).components_.dtype == np.float64


@pytest.mark.parametrize("input_dtype", [np.float64, np.int32, np.uint32, np.int64])
def test_transform_centers_wide_input_before_rounding(patches, rng, input_dtype):
    preprocessing = sd.Preprocessing(center=True, normalize=True)
    coder = sd.SparseCoder(sd.Dictionary(patches[:40], alpha=0.1, preprocessing=preprocessing))
    X = rng.integers(0, 20, (10, 64))
    expected = coder.transform(X)
    assert expected.any()
    np.testing.assert_allclose(coder.transform((X + 2**30).astype(input_dtype)), expected, atol=1e-6)


def test_int_n_components_applies_to_every_level(patches):
    model = sd.HierarchicalDictionaryLearning(4, n_dims=(8, 16), max_steps=2).fit(patches[:200])
    assert [level.atoms.shape for level in model.hierarchy_.levels] == [(4, 8), (4, 16)]


@pytest.mark.parametrize(
    "options",
    [
        {"n_nonzero": 2},
        {"method": "ksvd"},
        {"projection": 12, "projection_kind": "sign"},
        {"batch_size": 50, "tol": 0},
        {"solver": "saddle", "alpha": 0.2},
    ],
    ids=str,
)
def test_dictionary_learning_forwards_options(patches, options):
    X, options = abs(patches[:300]), options | {"max_steps": 3, "random_state": 1}
    model = sd.DictionaryLearning(8, dict_init=X[:8], positive_dict=True, **options).fit(X)
    expected = sd.learn_dictionary(X, 8, init=X[:8], positive_atoms=True, **options)
    np.testing.assert_array_equal(model.components_, expected.pixel_atoms)


def test_hierarchical_learning_forwards_options(patches):
    X = patches[:300]
    options = {"n_dims": (8, 12), "alphas": (0.3, 0.2), "max_steps": 2, "random_state": 1}
    options |= {"cumulative": True, "projection_kind": "range"}
    model = sd.HierarchicalDictionaryLearning((2, 6), positive_code=True, **options).fit(X)
    expected = sd.learn_hierarchy(X, (2, 6), positive_codes=True, **options)
    np.testing.assert_array_equal(model.components_, expected.pixel_atoms)
