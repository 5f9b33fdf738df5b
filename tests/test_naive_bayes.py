import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.naive_bayes import MultinomialNB

import jaxml
from jaxml.naive_bayes import naive_bayes

X = np.array([[2, 0, 1, 0], [3, 1, 0, 0], [0, 2, 2, 0], [0, 1, 3, 1], [1, 1, 1, 0], [0, 0, 0, 0]])
Y = np.array(["spam", "spam", "ham", "ham", "news", "ham"])


@pytest.mark.parametrize("matrix_format", [np.array, sparse.csr_array, sparse.coo_matrix])
def test_matches_scikit_learn(matrix_format):
    model = naive_bayes(0.5)
    weights = np.array([1, 2, 0, 1, 3, 1])
    reference = MultinomialNB(alpha=0.5).fit(X, Y, sample_weight=weights)
    params = model.closed_form(matrix_format(X), Y, weights=weights)
    assert_allclose(model.predict(params, matrix_format(X)), reference.predict_proba(X))
    joint_log_probs = reference.predict_joint_log_proba(X)
    assert_allclose(
        model.log_prob_given_class(params, matrix_format(X)),
        joint_log_probs - reference.class_log_prior_,
    )
    row_logliks = joint_log_probs[Y[:, None] == reference.classes_]
    assert_allclose(
        model.loglik(params, matrix_format(X), Y, weights=weights), weights @ row_logliks
    )


def test_word_sequence_probability_is_product_of_word_probabilities():
    params = {"class_probs": [0.5, 0.5], "word_probs": [[0.2, 0.3, 0.5], [0.7, 0.2, 0.1]]}
    actual = np.exp(naive_bayes().log_prob_given_class(params, [[1, 1, 3]]))
    assert_allclose(actual, [[0.2 * 0.3 * 0.5**3, 0.7 * 0.2 * 0.1**3]])


def test_fit_matches_closed_form():
    model = naive_bayes()
    reference = MultinomialNB().fit(X, Y)
    fit = jaxml.fit(model, X, Y)
    assert_allclose(fit.params["word_probs"], np.exp(reference.feature_log_prob_), rtol=1e-6)
    assert_allclose(fit.predict(sparse.csr_array(X)), reference.predict_proba(X), rtol=1e-6)
    assert_allclose(fit.loglik, model.loglik(model.closed_form(X, Y), X, Y), rtol=1e-6)


@pytest.mark.parametrize("matrix_format", [np.array, sparse.csr_array])
def test_zero_alpha_produces_no_nan(matrix_format):
    model = naive_bayes(alpha=0)
    counts = matrix_format([[2, 0], [0, 2]])
    params = model.closed_form(counts, [0, 1])
    actual = model.predict(params, matrix_format([[2, 0], [0, 2], [1, 1], [2, 1], [0, 0]]))
    assert actual.tolist() == [[1, 0], [0, 1], [0.5, 0.5], [1, 0], [0.5, 0.5]]
    assert model.loglik(params, counts, [0, 1]) == 2 * np.log(0.5)
    assert model.loglik(params, counts, [1, 0]) == -np.inf


def test_large_sparse_matrix_is_not_densified():
    document_count = 300_000
    counts = sparse.eye_array(document_count, format="csr")
    y = np.arange(document_count) % 2
    model = naive_bayes()
    params = model.closed_form(counts, y)
    assert_allclose(model.predict(params, counts)[np.arange(document_count), y], 2 / 3)
    assert_allclose(
        model.loglik(params, counts, y), document_count * np.log(0.5 * 2 / (1.5 * document_count))
    )


def test_sampled_documents_recover_true_parameters():
    truth = {"class_probs": [0.25, 0.75], "word_probs": [[0.2, 0.3, 0.5], [0.7, 0.3, 0.0]]}
    model = naive_bayes(0)
    lengths = np.arange(4000) % 9
    counts, y = model.sample_documents(0, truth, 4000, lengths)
    assert np.array_equal(counts.sum(1), lengths)
    for name, actual in model.closed_form(counts, y).items():
        assert_allclose(actual, truth[name], atol=4 * np.sqrt(0.25 / 4000))
    assert np.array_equal(y, model.sample_documents(jax.random.key(0), truth, 4000, 5)[1])


def test_model_supports_jit_and_pickle():
    model = naive_bayes()
    actual = jax.jit(model.predict)(model.closed_form(X, Y), X)
    assert_allclose(actual, MultinomialNB().fit(X, Y).predict_proba(X))
    assert pickle.loads(pickle.dumps(model)) is model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, params: naive_bayes(-1), "alpha"),
        (
            lambda model, params: model.closed_form(sparse.csr_array(-X), Y),
            "negative at row 0, column 0",
        ),
        (lambda model, params: model.predict(params, [[1, np.nan, 0, 0]]), "missing value"),
        (lambda model, params: model.predict(params, X[:, :3]), "X has 3 columns"),
        (lambda model, params: model.sample_documents(0, params, 3, [1, 2]), "length"),
    ],
)
def test_invalid_arguments_raise_descriptive_error(call, message):
    model = naive_bayes()
    with pytest.raises(ValueError, match=message):
        call(model, model.closed_form(X, Y))


def test_labelled_word_probabilities_follow_the_columns_of_a_frame():
    model = jaxml.naive_bayes()
    X = pd.DataFrame({"cat": [2, 0], "dog": [0, 1]})
    word_probs = pd.DataFrame({"dog": [0.1, 0.7], "cat": [0.9, 0.3]})
    params = {"class_probs": [0.5, 0.5], "word_probs": word_probs}
    expected = np.array([[0.81, 0.09], [0.1, 0.7]])
    assert_allclose(np.exp(model.log_prob_given_class(params, X)), expected)
    assert_allclose(model.predict(params, X), expected / expected.sum(1, keepdims=True))
    assert_allclose(model.loglik(params, X, [0, 1]), np.log(0.25 * 0.81 * 0.7))
