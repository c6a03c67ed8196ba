"""scikit-learn's estimator checks, for the default estimators and for each option in turn."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator, estimator_checks_generator

import sparsedict as sd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")

THREAD_OPTIONS = [{"n_threads": 1}, {"n_jobs": -1}]
TRANSFORMER_OPTIONS = [{"positive_code": True}, {"sparse_output": True}, *THREAD_OPTIONS]
CODER_OPTIONS = [{"transform_alpha": 0.1}, {"transform_n_nonzero_coefs": 2}, {"allow_nan": True}]
RANDOM_KINDS = ("orthogonal", "gaussian", "sign", "sparse", "fast")
OPTIONS_BY_ESTIMATOR = {
    sd.DictionaryLearning(max_steps=3): [
        {"n_components": 3},
        {"alpha": 0.1},
        {"n_nonzero": 2},
        {"method": "batch"},
        {"method": "ksvd"},
        {"solver": "saddle"},
        *({"projection": 2, "projection_kind": kind} for kind in (*RANDOM_KINDS, "range")),
        {"batch_size": 5},
        {"max_iter": 2, "max_steps": None},
        {"tol": 0},
        {"positive_dict": True},
        {"fit_intercept": True},
        {"robust": False},
        {"random_state": 1},
        *CODER_OPTIONS,
        *TRANSFORMER_OPTIONS,
    ],
    sd.SparseCoder(): [
        {"nnls": True},
        {"nnls": True, "sum_to_one": True},
        *CODER_OPTIONS,
        *TRANSFORMER_OPTIONS,
    ],
    sd.HierarchicalDictionaryLearning((2, 4), max_steps=3): [
        {"n_components": 3},
        {"n_dims": (1, 1)},
        {"alphas": (0.2, 0.1)},
        {"cumulative": True},
        {"fit_intercept": True},
        {"robust": False},
        {"projection_kind": "range"},
        {"max_iter": 2, "max_steps": 60},
        {"random_state": 1},
        *TRANSFORMER_OPTIONS,
    ],
    sd.SparseRepresentationClassifier(): [
        {"alpha": 0.05},
        {"projection": 2, "random_state": 1},
        *THREAD_OPTIONS,
    ],
    sd.SparseLinearClassifier(): [
        {"loss": "logistic"},
        {"alpha": 0, "l2": 1},
        {"fit_intercept": False},
        *({"sketch_size": 4, "sketch": kind, "random_state": 1} for kind in RANDOM_KINDS),
        *(
            {"sketch_size": 4, "side": side, "refine": refine}
            for side in ("features", "samples")
            for refine in ("certify", "refit", "none")
        ),
        {"tol": 1e-3},
        {"class_weight": "balanced"},
        {"max_iter": 20},
        *THREAD_OPTIONS,
    ],
}
# Their values fix the number of features, atoms or signals, which the checks vary.
SHAPE_DEPENDENT_OPTIONS = {
    "dictionary",
    "dict_init",
    "fixed_atoms",
    "groups",
    "group_weights",
    "l1",
    "group_size",
}
# The checks whose outcome depends on options. Running all checks for every option takes minutes.
QUICK_CHECKS = {
    "check_estimators_pickle",
    "check_fit2d_1feature",
    "check_fit2d_1sample",
    "check_fit_score_takes_y",
    "check_methods_subset_invariance",
    "check_n_features_in_after_fitting",
    "check_sample_weight_equivalence_on_dense_data",
}
CONFIGURED_ESTIMATORS = [
    clone(estimator).set_params(**options)
    for estimator, option_sets in OPTIONS_BY_ESTIMATOR.items()
    for options in option_sets
]


@pytest.mark.parametrize(
    "estimator",
    [
        *OPTIONS_BY_ESTIMATOR,
        sd.SparseLinearClassifier(fit_intercept=False),
        sd.SparseLinearClassifier("logistic", l2=1, sketch_size=4),
    ],
    ids=repr,
)
def test_estimator_passes_all_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize("estimator", CONFIGURED_ESTIMATORS, ids=repr)
def test_option_passes_quick_checks(estimator):
    checks = [pair for pair in estimator_checks_generator(estimator) if pair[1].func.__name__ in QUICK_CHECKS]
    assert checks
    for instance, check in checks:
        check(instance)


@pytest.mark.parametrize("estimator", OPTIONS_BY_ESTIMATOR, ids=repr)
def test_option_table_covers_every_parameter(estimator):
    tested_names = set().union(*OPTIONS_BY_ESTIMATOR[estimator])
    assert estimator.get_params().keys() <= tested_names | SHAPE_DEPENDENT_OPTIONS


@pytest.mark.parametrize(
    "estimator",
    [
        sd.SparseCoder(np.eye(4)),
        sd.SparseCoder(sd.Dictionary(np.eye(4), n_nonzero=2)),
        sd.DictionaryLearning(fixed_atoms=np.eye(2, 4), max_steps=2, random_state=0),
        sd.DictionaryLearning(dict_init=np.eye(4), max_steps=2, random_state=0),
        sd.DictionaryLearning(
            projection=sd.random_projection(4, 3, random_state=0), max_steps=2, random_state=0
        ),
    ],
    ids=["array dictionary", "Dictionary", "fixed_atoms", "dict_init", "Projection"],
)
def test_shape_dependent_option_supports_clone(rng, estimator):
    X = rng.standard_normal((30, 4))
    codes = estimator.fit_transform(X)
    assert codes.any()
    np.testing.assert_array_equal(clone(estimator).fit_transform(X), codes)
