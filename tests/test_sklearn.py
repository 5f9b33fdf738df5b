import math
import os
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model, naive_bayes
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import jaxml
from jaxml.sklearn import LogisticRegression, MultinomialNB, Regressor

RNG = np.random.default_rng(0)
X = RNG.poisson(1.0, size=(60, 3)).astype(float)
WEIGHTS = RNG.uniform(0.2, 3, size=60)
MULTICLASS_LABELS = np.array(["cat", "dog", "fox"])[(X + RNG.gumbel(size=X.shape)).argmax(1)]
BINARY_LABELS = np.where(MULTICLASS_LABELS == "cat", "cat", "other")
COUNTS = RNG.poisson(np.exp(0.3 * X[:, 0]))
PRECISE_SOLVER_OPTIONS = {"solver": "newton-cholesky", "tol": 1e-12}

# These checks compile at most one model. The others compile many, and run with JAXML_ALL_CHECKS=1.
QUICK_CHECKS = {
    "check_complex_data",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_dont_overwrite_parameters",
    "check_dict_unchanged",
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_estimators_empty_data_messages",
    "check_estimators_unfitted",
    "check_fit1d",
    "check_fit2d_predict1d",
    "check_get_params_invariance",
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    "check_mixin_order",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_requires_y_none",
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
    "check_set_params",
    "check_valid_tag_types",
}


def iter_estimator_checks():
    for estimator in (LogisticRegression(), MultinomialNB(), Regressor()):
        should_run_all_checks = os.environ.get("JAXML_ALL_CHECKS") or isinstance(
            estimator, MultinomialNB
        )
        for instance, check in estimator_checks_generator(estimator):
            name = check.func.__name__
            if should_run_all_checks or name in QUICK_CHECKS:
                yield pytest.param(instance, check, id=f"{type(estimator).__name__}-{name}")


# Some checks fit data with no regular maximum, such as more columns than rows.
@pytest.mark.filterwarnings("ignore::jaxml.FitWarning")
@pytest.mark.parametrize(("estimator", "check"), list(iter_estimator_checks()))
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("design", "y", "options"),
    [
        (X, BINARY_LABELS, {"C": 0.3}),
        (X, MULTICLASS_LABELS, {"C": 0.3}),
        (sparse.coo_array(X), MULTICLASS_LABELS, {"C": 2.0, "fit_intercept": False}),
        (X, BINARY_LABELS, {"C": math.inf}),
        (X, MULTICLASS_LABELS, {"C": 0.3, "class_weight": "balanced"}),
        (X, BINARY_LABELS, {"C": 0.3, "class_weight": {"cat": 3}}),
    ],
    ids=["logistic", "softmax", "sparse", "unpenalised", "balanced", "by class"],
)
def test_logistic_regression_matches_scikit_learn(design, y, options):
    actual = LogisticRegression(**options).fit(design, y, sample_weight=WEIGHTS)
    reference = linear_model.LogisticRegression(**options, **PRECISE_SOLVER_OPTIONS).fit(
        X, y, sample_weight=WEIGHTS
    )
    np.testing.assert_allclose(actual.coef_, reference.coef_, atol=1e-7)
    np.testing.assert_allclose(actual.intercept_, reference.intercept_, atol=1e-7)
    np.testing.assert_allclose(actual.predict_proba(design), reference.predict_proba(X), atol=1e-7)
    np.testing.assert_allclose(
        actual.predict_log_proba(design), reference.predict_log_proba(X), 1e-6
    )
    assert actual.n_iter_.shape == reference.n_iter_.shape
    scores = actual.decision_function(design)
    np.testing.assert_allclose(scores, reference.decision_function(X), atol=1e-6)
    assert actual.predict(design).tolist() == reference.predict(X).tolist()


def test_naive_bayes_matches_scikit_learn():
    design = sparse.csr_matrix(X)
    actual = MultinomialNB(alpha=0.5).fit(design, MULTICLASS_LABELS, sample_weight=WEIGHTS)
    reference = naive_bayes.MultinomialNB(alpha=0.5).fit(
        X, MULTICLASS_LABELS, sample_weight=WEIGHTS
    )
    np.testing.assert_allclose(actual.feature_log_prob_, reference.feature_log_prob_)
    np.testing.assert_allclose(
        actual.predict_log_proba(1e4 * X), reference.predict_log_proba(1e4 * X)
    )
    np.testing.assert_allclose(actual.class_log_prior_, reference.class_log_prior_)
    np.testing.assert_allclose(actual.predict_proba(design), reference.predict_proba(X))


def test_regressor_matches_scikit_learn_after_clone_and_pickle():
    actual = clone(Regressor(jaxml.poisson, C=0.1)).fit(X, COUNTS, sample_weight=WEIGHTS)
    actual = pickle.loads(pickle.dumps(actual))
    reference = linear_model.PoissonRegressor(
        alpha=1 / (0.1 * WEIGHTS.sum()), **PRECISE_SOLVER_OPTIONS
    )
    reference.fit(X, COUNTS, sample_weight=WEIGHTS)
    np.testing.assert_allclose(actual.coef_, reference.coef_, atol=1e-8)
    np.testing.assert_allclose(actual.intercept_, reference.intercept_, atol=1e-8)
    np.testing.assert_allclose(actual.predict(X), reference.predict(X))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_c_matches_ridge_and_gamma_regressor_at_any_response_scale(scale):
    y = COUNTS + WEIGHTS[::-1]
    actual = Regressor(C=0.1).fit(X, scale * y, sample_weight=WEIGHTS)
    ridge = linear_model.Ridge(alpha=10).fit(X, y, sample_weight=WEIGHTS)
    np.testing.assert_allclose(actual.coef_ / scale, ridge.coef_, rtol=1e-7)
    sigma = np.sqrt(np.average((y - ridge.predict(X)) ** 2, weights=WEIGHTS))
    np.testing.assert_allclose(actual.result_.params["sigma"] / scale, sigma, rtol=1e-7)
    gamma = linear_model.GammaRegressor(alpha=10 / 60, **PRECISE_SOLVER_OPTIONS).fit(X, y)
    actual = Regressor(jaxml.gamma, C=0.1).fit(X, scale * y)
    np.testing.assert_allclose(actual.predict(X) / scale, gamma.predict(X), rtol=1e-7)


def test_penalised_student_t_is_scale_equivariant():
    y = X[:, 0] + np.random.default_rng(1).standard_t(3, 60)
    unscaled, scaled = (Regressor(jaxml.student_t, C=0.1).fit(X, scale * y) for scale in (1, 1000))
    np.testing.assert_allclose(scaled.coef_, 1000 * unscaled.coef_, rtol=1e-5)


def test_penalised_regressor_predicts_constant_response():
    np.testing.assert_allclose(Regressor(C=1).fit(X, np.full(60, 3.0)).predict(X), 3)


def test_collinear_and_separated_data_give_finite_predictions():
    duplicated_columns = X[:, [0, 0]]
    with pytest.warns(jaxml.FitWarning, match="not unique"):
        regressor = Regressor().fit(duplicated_columns, COUNTS)
    np.testing.assert_allclose(regressor.coef_.sum(), np.polyfit(X[:, 0], COUNTS, 1)[0], rtol=1e-6)
    assert np.isfinite(regressor.predict(X[:, :2])).all()
    with pytest.warns(jaxml.FitWarning, match="no finite maximum"):
        classifier = LogisticRegression(C=math.inf).fit(X, X[:, 0] > 1)
    assert np.isfinite(classifier.predict_log_proba(X)).all()
    assert classifier.score(X, X[:, 0] > 1) == 1


@pytest.mark.parametrize("estimator", [LogisticRegression(), MultinomialNB(), Regressor()])
def test_misaligned_indexes_and_masked_values_are_rejected(estimator):
    frame = pd.DataFrame(X)
    y = pd.Series(COUNTS > 1, dtype=int)
    for method in (estimator.fit, estimator.score):
        with pytest.raises(ValueError, match="different orders"):
            method(frame, y[::-1])
    with pytest.raises(ValueError, match="NaN"):
        estimator.fit(np.ma.masked_equal(X, 2), y)


def test_pipeline_grid_search_scores_match_scikit_learn():
    def compute_grid_scores(classifier):
        grid = {"logisticregression__C": [0.001, 1.0]}
        pipeline = make_pipeline(StandardScaler(), classifier)
        grid_search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3).fit(
            X, BINARY_LABELS
        )
        return grid_search.cv_results_["mean_test_score"]

    expected = compute_grid_scores(linear_model.LogisticRegression(**PRECISE_SOLVER_OPTIONS))
    np.testing.assert_allclose(compute_grid_scores(LogisticRegression()), expected)


def test_naive_bayes_in_a_text_pipeline():
    pipeline = make_pipeline(CountVectorizer(), MultinomialNB())
    pipeline.fit(["purr purr meow", "woof bark", "meow hiss", "bark growl"], ["cat", "dog"] * 2)
    assert pipeline.predict(["a loud meow", "bark bark"]).tolist() == ["cat", "dog"]


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (LogisticRegression(C=0), BINARY_LABELS, "C must be positive"),
        (LogisticRegression(), np.ones(60), "one class"),
        (MultinomialNB(alpha=-1), BINARY_LABELS, "alpha"),
        (Regressor("poisson"), COUNTS, "needs a Model"),
        (Regressor(jaxml.binomial), COUNTS, "one number per row"),
        (Regressor(jaxml.categorical), COUNTS, "one number per row"),
    ],
)
def test_invalid_settings_raise_descriptive_error(estimator, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)


@pytest.mark.parametrize("estimator", [LogisticRegression(), Regressor(), Regressor(alpha=2.0)])
def test_pickle_excludes_training_data(estimator):
    weights = np.linspace(1, 2, len(X))
    estimator = clone(estimator).fit(X, BINARY_LABELS[0] == BINARY_LABELS, sample_weight=weights)
    pickled_bytes = pickle.dumps(estimator)
    restored = pickle.loads(pickled_bytes)
    assert X[7, 0].tobytes() not in pickled_bytes
    assert weights[7].tobytes() not in pickled_bytes
    np.testing.assert_array_equal(restored.predict(X), estimator.predict(X))
    assert str(restored.result_) == str(estimator.result_)
    with pytest.raises(ValueError, match="needs the fitted rows"):
        restored.result_.residuals()


def test_alpha_is_inverse_of_c():
    expected = LogisticRegression(C=0.25).fit(X, BINARY_LABELS).coef_
    np.testing.assert_allclose(LogisticRegression(alpha=4).fit(X, BINARY_LABELS).coef_, expected)
    with pytest.raises(ValueError, match="not both"):
        LogisticRegression(C=0.5, alpha=4).fit(X, BINARY_LABELS)
