"""Multinomial naive Bayes, in which the words of a document are independent given its class."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxml.data import checks
from jaxml.data.columns import Column, ConvertedColumns, Kind, format_location, list_axis_indexes
from jaxml.data.containers import get_column_names
from jaxml.models.model import Model, Support, cache_combinator
from jaxml.parameters.constraints import simplex
from jaxml.parameters.linked_values import ParameterValues, log
from jaxml.runtime import jax_settings
from jaxml.runtime.arrays import Array, IntArray, get_namespace, is_sparse, is_traced, to_dense

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_SUPPORT_MESSAGE = "word counts must be 0 or more"


def naive_bayes(alpha: float = 1.0) -> "NaiveBayes":
    """Create the joint model of word counts and a class, whose data are `(X, y)`.

    P(x, y) = class_probs[y] * prod_w word_probs[y, w] ** x[w] is the probability of one sequence
    of words with the counts x. The classes are in the order that a categorical `y` declares, or
    else sorted. Every method of the model accepts a `scipy.sparse` X and keeps it sparse.

    Args:
        alpha: The pseudocount that is added to every word in every class. It is implemented as a
            prior, so `fit` and `closed_form` agree, and `loglik` excludes it.

    Returns:
        A model with the parameters `class_probs`, of shape (classes,), and `word_probs`, of shape
        (classes, words).

    Raises:
        ValueError: If `alpha` is negative or not finite.
    """
    if not 0 <= alpha < math.inf:
        raise ValueError(f"alpha must be a finite number, 0 or more; not {alpha}")
    return cast(NaiveBayes, _build_naive_bayes(float(alpha)))


class NaiveBayes(Model):
    """The model that `naive_bayes` returns.

    Its methods use matrix products with X instead of mapping over the rows, so X may be sparse.
    """

    def loglik(
        self, params: ParameterValues, *data: Any, weights: ArrayLike | None = None
    ) -> Array:
        """Compute log P(x, y), summed over rows.

        Args:
            params: `class_probs` and `word_probs`.
            *data: The word counts X, of shape (documents, words), and the class labels y.
            weights: One non-negative weight per row. Rows of weight 0 are ignored.

        Returns:
            A scalar, which does not include the prior that `alpha` defines.

        Raises:
            ValueError: If `params`, `data` or `weights` is invalid, or X and `word_probs` have
                different numbers of columns.
        """
        arrays, classes = self.validate_data(data)
        values = self.validate_params(params, tuple(map(get_column_names, data)), classes)
        if classes is not None:
            arrays = self._remap_class_indices(values, arrays, classes)
        X = arrays[0]
        y = arrays[1].astype(int)
        impossible_counts, log_probs = _compute_joint_log_probs(values, X)
        xp = get_namespace(log_probs, y)
        row_logliks = xp.where(impossible_counts > 0, -np.inf, log_probs)[xp.arange(len(y)), y]
        if weights is None:
            return row_logliks.sum()
        row_weights = checks.validate_weights(
            weights, len(row_logliks), list_axis_indexes(self.columns, data)
        )
        return row_weights[row_weights > 0] @ row_logliks[row_weights > 0]

    def predict(self, params: ParameterValues, *covariates: Any, kind: str = "mean") -> Array:
        """Compute the posterior class probabilities P(y | x) of each document.

        With `alpha=0`, a document can have probability 0 in every class. The posterior is then
        restricted to the classes in which the fewest of its words have probability 0, and is
        computed from its other words.

        Args:
            params: `class_probs` and `word_probs`.
            *covariates: The word counts X, of shape (documents, words).
            kind: Only "mean" is supported.

        Returns:
            An array of shape (documents, classes).

        Raises:
            ValueError: If `params` or `kind` is invalid, X has a negative or non-finite count, or X
                and `word_probs` have different numbers of columns.
        """
        values = self.validate_params(params, self.get_covariate_column_names(covariates))
        return self.get_prediction_function(kind)(values, self._validate_word_counts(covariates))

    def log_prob_given_class(self, params: ParameterValues, X: Any) -> Array:
        """Compute log P(x | y) of each document's sequence of words, for every class.

        Args:
            params: `class_probs` and `word_probs`.
            X: Dense or sparse word counts, of shape (documents, words).

        Returns:
            An array of shape (documents, classes), with -inf where a word has probability 0.

        Raises:
            ValueError: If `params` is invalid, `X` has a negative or non-finite count, or `X` and
                `word_probs` have different numbers of columns.
        """
        values = self.validate_params(params, self.get_covariate_column_names([X]))
        word_counts = self._validate_word_counts([X])
        impossible_counts, log_probs = _compute_word_log_probs(values, word_counts)
        return get_namespace(log_probs).where(impossible_counts > 0, -np.inf, log_probs)

    @jax_settings.wrap_in_supported_settings()
    def sample_documents(
        self, key: jax.Array | int, params: ParameterValues, n: int, length: ArrayLike
    ) -> tuple["csr_array", IntArray]:
        """Draw documents and their classes from the model.

        Args:
            key: A JAX random key, or an integer seed.
            params: `class_probs` and `word_probs`.
            n: The number of documents.
            length: The number of words in every document, or one number per document.

        Returns:
            The sparse word counts, of shape (n, words), and the class index of each document.

        Raises:
            ValueError: If `n` is not a positive integer, `length` is not one or `n` non-negative
                integers, or `params` is invalid.
        """
        from scipy import sparse

        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n must be a positive whole number, not {n!r}")
        lengths = np.asarray(length)
        if lengths.shape not in ((), (n,)) or not np.all((lengths >= 0) & (lengths % 1 == 0)):
            raise ValueError(f"length must be a whole number of words, or {n} of them")
        values = self.validate_params(params)
        class_probs, word_probs = (np.asarray(values[name], float) for name in self.params)
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        y = rng.choice(len(class_probs), n, p=class_probs)
        # These three arrays have one entry per token.
        document_indices = np.repeat(np.arange(n), lengths.astype(int))
        class_indices = y[document_indices]
        word_indices = np.empty_like(document_indices)
        for class_index, probs in enumerate(word_probs):
            token_mask = class_indices == class_index
            word_indices[token_mask] = rng.choice(len(probs), np.sum(token_mask), p=probs)
        shape = (n, word_probs.shape[1])
        X = sparse.csr_array((np.ones_like(word_indices), (document_indices, word_indices)), shape)
        return X, y

    def validate_data(self, data: Sequence[Any]) -> ConvertedColumns:
        """Convert `data` with `convert_data`, and check its values unless they are traced.

        The support is checked on all of X at once, because a sparse X cannot be mapped by row.

        Args:
            data: The word counts X and the class labels y.

        Returns:
            The arrays and the class labels of the response.

        Raises:
            ValueError: If conversion fails, or `data` has no rows, a non-finite value or a negative
                count.
        """
        converted = self.convert_data(data)
        checks.check_has_rows(converted.arrays[0].shape[0])
        self._check_values(converted.arrays)
        return converted

    def _validate_word_counts(self, covariates: Sequence[Any]) -> Array:
        arrays = self.validate_covariates(covariates)
        self._check_values(arrays)
        return arrays[0]

    def _check_values(self, arrays: Sequence[Array]) -> None:
        """Raise ValueError if `arrays`, (X,) or (X, y), has a non-finite value or X is negative."""
        if is_traced(arrays):
            return
        checks.check_finite_columns(self.columns[: len(arrays)], arrays)
        row_indices, word_indices = (arrays[0] < 0).nonzero()
        if len(row_indices):
            location = format_location((row_indices[0], word_indices[0]))
            raise ValueError(f"X is negative{location}; {_SUPPORT_MESSAGE}")


@cache_combinator
def _build_naive_bayes(alpha: float) -> Model:
    def compute_log_prior(params: ParameterValues) -> Array:
        return alpha * log(params, "word_probs").sum()

    return NaiveBayes(
        _compute_log_prob,
        {"class_probs": simplex([0.5, 0.5]), "word_probs": simplex(np.full((2, 2), 0.5))},
        name="naive Bayes",
        columns=(Column("X", Kind.VECTOR), Column("y", Kind.CLASS)),
        support=Support(lambda x, y: (x >= 0).all(), _SUPPORT_MESSAGE),
        estimator=lambda weights, X, y: _estimate_params(weights, X, y, alpha),
        mean=_compute_class_probabilities,
        discrete=True,
        prior=compute_log_prior if alpha else None,
        shapes=lambda row_shapes, class_count: {
            "class_probs": (class_count,),
            "word_probs": (class_count, *row_shapes[0]),
        },
    )


def _compute_log_prob(params: ParameterValues, x: Array, y: Array) -> Array:
    class_index = y.astype(int)
    word_log_probs = jnp.where(x > 0, log(params, "word_probs")[class_index], 0)
    return log(params, "class_probs")[class_index] + x @ word_log_probs


def _estimate_params(weights: Array, X: Array, y: Array, alpha: float) -> ParameterValues:
    from scipy import sparse

    # Shape (classes, documents), with the weight of each document in the row of its class.
    membership = sparse.csr_array((weights, (y.astype(int), np.arange(len(y)))))
    counts = membership @ X
    counts = to_dense(counts) + alpha
    # A class with no words has no estimate at alpha = 0. Use the limit as alpha -> 0: uniform.
    counts = np.where(counts.any(1, keepdims=True), counts, 1)
    return {
        "class_probs": membership.sum(1) / weights.sum(),
        "word_probs": counts / counts.sum(1, keepdims=True),
    }


def _compute_word_log_probs(params: ParameterValues, X: Array) -> tuple[Array, Array]:
    """Return the number of words with probability 0, and the log-probability of the other words.

    Both have shape (documents, classes).
    """
    probs = np.asarray(params["word_probs"]) if is_sparse(X) else params["word_probs"]
    if probs.shape[1:] != X.shape[-1:]:
        raise ValueError(f"X has {X.shape[-1]} columns, but word_probs has shape {probs.shape}")
    xp = get_namespace(probs, X)
    impossible_counts = X @ (probs == 0).T.astype(probs.dtype)
    return impossible_counts, X @ xp.log(xp.where(probs == 0, 1, probs)).T


def _compute_joint_log_probs(params: ParameterValues, X: Array) -> tuple[Array, Array]:
    """Add the class log-probabilities to the result of `_compute_word_log_probs`.

    A class with probability 0 has an infinite count of impossible words.
    """
    impossible_counts, log_probs = _compute_word_log_probs(params, X)
    class_probs = params["class_probs"]
    xp = get_namespace(log_probs, class_probs)
    return (
        xp.where(class_probs == 0, np.inf, impossible_counts),
        log_probs + xp.log(xp.where(class_probs == 0, 1, class_probs)),
    )


def _compute_class_probabilities(params: ParameterValues, X: Array) -> Array:
    impossible_counts, log_probs = _compute_joint_log_probs(params, X)
    xp = get_namespace(log_probs)
    candidate_mask = impossible_counts == impossible_counts.min(-1, keepdims=True)
    log_probs = xp.where(candidate_mask, log_probs, -np.inf)
    odds = xp.exp(log_probs - log_probs.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)
