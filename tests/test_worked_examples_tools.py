"""Textbook results for probability, metrics and text, through the public API."""

import math

import numpy as np
import pytest

from jaxml import metrics
from jaxml.probability import Gaussian, RandomVariable
from jaxml.text import KeywordClassifier, elongated_words


def build_label_pair(confusion):
    """Return gold and predicted labels with the matrix `confusion`, whose rows are gold."""
    counts = np.array(confusion)
    return [np.repeat(axis.ravel(), counts.ravel()) for axis in np.indices(counts.shape)]


def test_events_on_two_dice():
    x, y = (RandomVariable.uniform(range(1, 7)) for _ in range(2))
    a = x.isin({3, 4})
    b = x == 1
    c = y.isin({3, 4})
    assert a.probability() == 1 / 3
    assert b.probability() == 1 / 6
    assert (a & b).probability() == 0
    assert (a | b).probability() == 1 / 2
    assert a.independent_of(c)
    assert not a.independent_of(b)
    for event, condition in [(a, b), (a, c), (b, a | b)]:
        expected = (event & condition).probability() / condition.probability()
        assert event.given(condition).probability() == pytest.approx(expected)


def test_mean_variance_and_median():
    x = RandomVariable({0: 0.2, 1: 0.5, 10: 0.3})
    assert x.mean() == pytest.approx(0.5 + 3)
    assert x.variance() == pytest.approx(0.5 + 30 - 3.5**2)
    assert x.variance() == pytest.approx((x**2).mean() - x.mean() ** 2)
    assert x.median() == 1


def test_affine_maps_and_sums_of_gaussians():
    mu = 1.5
    sigma = 2
    a = -3
    b = 4
    x = Gaussian(mu, sigma)
    y = Gaussian(10, 5)
    assert ((a * x + b).mean(), (a * x + b).variance()) == (a * mu + b, a**2 * sigma**2)
    assert ((x + y).mean(), (x + y).variance()) == (mu + 10, sigma**2 + 25)


def test_accuracy_precision_recall_and_f1():
    assert metrics.accuracy(["cat", "dog", "cat"], ["cat", "dog", "dog"]) == 2 / 3
    true_negatives = 10
    false_positives = 2
    false_negatives = 3
    true_positives = 5
    label_pair = build_label_pair(
        [[true_negatives, false_positives], [false_negatives, true_positives]]
    )
    precision = true_positives / (true_positives + false_positives)
    recall = true_positives / (true_positives + false_negatives)
    assert metrics.precision(*label_pair, average=None)[1] == precision
    assert metrics.recall(*label_pair, average=None)[1] == recall
    assert metrics.f1(*label_pair, average=None)[1] == pytest.approx(
        2 / (1 / precision + 1 / recall)
    )


def test_confusion_matrix_has_gold_in_rows():
    matrix = metrics.confusion_matrix(gold=["cat", "cat", "dog"], predicted=["dog", "dog", "dog"])
    assert matrix.tolist() == [[0, 2], [0, 1]]


def test_macro_average_weights_classes_equally_and_micro_pools_counts():
    label_pair = build_label_pair([[810, 40, 50], [90, 23, 2], [100, 37, 148]])
    assert metrics.precision(*label_pair, average=None) == pytest.approx([0.81, 0.23, 0.74])
    assert round(100 * metrics.precision(*label_pair, average="macro"), 2) == 59.33
    assert metrics.precision(*label_pair, average="micro") == (810 + 23 + 148) / (1000 + 100 + 200)


def test_cosine_is_the_dot_product_of_unit_vectors():
    x = np.array([1, 2, 2])
    y = np.array([2, -3, 6])
    unit_x = x / math.hypot(*x)
    unit_y = y / math.hypot(*y)
    assert metrics.cosine_similarity(x, y) == pytest.approx(8 / (3 * 7))
    assert metrics.cosine_similarity(x, y) == pytest.approx(unit_x @ unit_y)
    assert metrics.cosine_similarity(x, x) == pytest.approx(1)


def test_elongated_words():
    assert elongated_words("Sooooo, ha, I hadda say so") == ["Sooooo"]


def test_keyword_rules_apply_in_order():
    classifier = KeywordClassifier({"cat": "cat", "dog": "dog"}, default="other")
    texts = ["my cat sleeps", "a dog barks", "the dog chased the cat", "one fish"]
    assert classifier.predict(texts).tolist() == ["cat", "dog", "cat", "other"]
