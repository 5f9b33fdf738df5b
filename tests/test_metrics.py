import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import metrics as reference
from sklearn.metrics import pairwise

from jaxml import metrics

SEED_STRATEGY = st.integers(0, 2**32 - 1)
LABEL_METRICS = [
    metrics.accuracy,
    metrics.confusion_matrix,
    metrics.precision,
    metrics.recall,
    metrics.f1,
    metrics.report,
]
LABEL_SETS = [[0, 1, 2], [-3, 0, 2, 5], [-(10**15), 7, 10**15], [False, True], ["b", "", "é", "ab"]]


@st.composite
def generate_label_pairs(draw):
    label_strategy = st.sampled_from(draw(st.sampled_from(LABEL_SETS)))
    rows = draw(st.lists(st.tuples(label_strategy, label_strategy), min_size=1, max_size=20))
    container = draw(st.sampled_from([list, np.array]))
    return tuple(map(container, zip(*rows, strict=True)))


@pytest.mark.filterwarnings("ignore:A single label was found")
@given(generate_label_pairs(), st.sampled_from(["macro", "micro", "weighted", None]))
def test_label_metrics_agree_with_scikit_learn(label_pair, average):
    expected = reference.precision_recall_fscore_support(
        *label_pair, average=average, zero_division=0
    )
    actual = [
        metric(*label_pair, average) for metric in (metrics.precision, metrics.recall, metrics.f1)
    ]
    assert_allclose(actual, expected[:3])
    assert metrics.accuracy(*label_pair) == pytest.approx(reference.accuracy_score(*label_pair))
    assert_array_equal(
        metrics.confusion_matrix(*label_pair), reference.confusion_matrix(*label_pair)
    )


GOLD = [0, 1, 1, 1, 0]
PREDICTED = [0, 1, 0, 1, 0]


def decode_labels(codes):
    return [["no", "yes"][code] for code in codes]


CONTAINERS = {
    "tuple": tuple,
    "booleans": lambda codes: np.array(codes, bool),
    "whole floats": lambda codes: np.array(codes, np.float32),
    "column": lambda codes: np.array(codes)[:, None],
    "huge unsigned": lambda codes: np.array(codes, np.uint64) + np.uint64(2**63),
    "bytes": lambda codes: np.array(decode_labels(codes), "S"),
    "objects": lambda codes: np.array(decode_labels(codes), object),
    "variable-width strings": lambda codes: np.array(decode_labels(codes), "T"),
    "nested strings": lambda codes: [[word] for word in decode_labels(codes)],
    "jax": jnp.array,
    "jax scalars": lambda codes: list(map(jnp.array, codes)),
    "pandas strings": lambda codes: pd.Series(decode_labels(codes), index=[4, 2, 0, 1, 3]),
    "pandas nullable": lambda codes: pd.Series(codes, dtype="Int64"),
    "pandas categorical": lambda codes: pd.Categorical(
        decode_labels(codes), ["yes", "unused", "no"]
    ),
    "pandas frame": lambda codes: pd.DataFrame({"y": decode_labels(codes)}),
    "polars strings": lambda codes: pl.Series(decode_labels(codes)),
    "polars categorical": lambda codes: pl.Series(decode_labels(codes), dtype=pl.Categorical),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_labels_are_accepted_in_any_container(container):
    gold = container(GOLD)
    predicted = container(PREDICTED)
    assert metrics.confusion_matrix(gold, predicted).tolist() == [[2, 0], [1, 2]]
    assert metrics.accuracy(gold, predicted) == 4 / 5
    labels = ["no", "yes"] if isinstance(gold, pd.Categorical) else None
    assert metrics.roc_auc(gold, [0.1, 0.9, 0.2, 0.8, 0.3], labels=labels) == 5 / 6


@pytest.mark.parametrize(
    ("gold", "predicted"),
    [
        (GOLD, np.array(PREDICTED) > 0.5),
        (np.array(decode_labels(GOLD)), pd.Series(decode_labels(PREDICTED))),
    ],
)
def test_labels_of_one_kind_match_across_types(gold, predicted):
    assert metrics.accuracy(gold, predicted) == 4 / 5
    assert metrics.recall(gold, predicted, None).tolist() == [1, 2 / 3]


def test_int8_labels_do_not_overflow():
    gold = np.tile(np.array([-128, 127], np.int8), 200)
    assert metrics.class_labels(gold, gold) == [-128, 127]
    assert metrics.confusion_matrix(gold, gold[::-1]).tolist() == [[0, 200], [200, 0]]


def test_rare_string_labels_in_long_array_are_encoded():
    gold = np.array(["d", "kk", "q"] * 2000)
    gold[[1, 2, 3, 5]] = ["a", "k", "z", "a"]
    predicted = np.roll(gold, 3)
    assert metrics.class_labels(gold, predicted) == ["a", "d", "k", "kk", "q", "z"]
    assert_array_equal(
        metrics.confusion_matrix(gold, predicted), reference.confusion_matrix(gold, predicted)
    )


def test_many_classes_do_not_allocate_confusion_matrix():
    gold = np.arange(200_000)
    assert metrics.recall(gold, gold - gold % 2) == 0.5


@pytest.mark.parametrize(
    ("gold", "predicted", "message"),
    [
        ([], [], "gold is empty"),
        ([0, 1], [0], "gold has 2 labels and predicted has 1"),
        ("ab", "ab", "sequence of labels"),
        ([1, 0], ["1", "0"], "different kinds"),
        (np.array([b"a"]), ["a"], "different kinds"),
        ([1, "1"], [1, 1], "gold mixes kinds.*row 1"),
        ([0, 1], [0.0, 0.8], "predicted has 0.8 at row 1.*probabilities"),
        ([0, 1], np.array([0, 0.8], object), "predicted has 0.8 at row 1.*probabilities"),
        ([0, 1], [[0.9, 0.1], [0.2, 0.8]], "probabilities.*argmax"),
        ([0, 1], [0, np.inf], "inf at row 1"),
        ([0, 1j], [0, 1], "whole numbers, booleans, strings or dates"),
        (pd.Series([[0], [0, 1]]), [0, 1], "one label per row"),
    ],
)
def test_invalid_labels_raise_descriptive_error(gold, predicted, message):
    for metric in LABEL_METRICS:
        with pytest.raises(ValueError, match=message):
            metric(gold, predicted)


@pytest.mark.parametrize(
    "gold",
    [
        [0, None],
        [0, np.nan],
        ["a", np.nan],
        np.ma.array([0, 1], mask=[False, True]),
        pd.Series(["a", None]),
        pd.Series([True, None], dtype="boolean"),
        pd.Categorical(["a", None]),
        pl.Series(["a", None]),
        pl.Series([1, None]),
    ],
)
def test_missing_labels_are_rejected(gold):
    with pytest.raises(ValueError, match=r"gold has a missing label .* at row 1"):
        metrics.f1(gold, gold)


def test_unknown_average_is_rejected():
    with pytest.raises(ValueError, match="average must be"):
        metrics.f1(GOLD, PREDICTED, average="binary")


def test_only_classes_that_occur_are_averaged():
    assert metrics.f1([0, 2], [0, 2]) == 1
    assert metrics.class_labels([0, 2], [0, 2]) == [0, 2]


def test_zero_over_zero_is_zero():
    gold = ["a", "b"]
    predicted = ["a", "c"]
    for metric in (metrics.precision, metrics.recall, metrics.f1):
        assert metric(gold, predicted, average=None).tolist() == [1, 0, 0]


def test_labels_order_and_extend_the_confusion_matrix():
    labels = [1, 7, 0]
    assert_array_equal(
        metrics.confusion_matrix(GOLD, PREDICTED, labels=labels),
        reference.confusion_matrix(GOLD, PREDICTED, labels=labels),
    )
    with pytest.raises(ValueError, match="leaves out 0"):
        metrics.confusion_matrix(GOLD, PREDICTED, labels=[1, 7])
    with pytest.raises(ValueError, match="more than once"):
        metrics.confusion_matrix(GOLD, PREDICTED, labels=[0, 1, 1])


def test_report_lists_classes_averages_and_undefined_ratios():
    text = metrics.report(["cat", "cat", "cat", "dog"], ["cat", "cat", "cat", "fox"], digits=2)
    assert text.splitlines() == [
        "class             precision  recall    f1  support",
        "cat                    1.00    1.00  1.00        3",
        "dog                    0.00    0.00  0.00        1",
        "fox                    0.00    0.00  0.00        0",
        "",
        "macro average          0.33    0.33  0.33        4",
        "micro average          0.75    0.75  0.75        4",
        "weighted average       0.75    0.75  0.75        4",
        "",
        "accuracy 0.75 (3 of 4)",
        "never predicted, so precision is 0/0, counted as 0: dog",
        "absent from gold, so recall is 0/0, counted as 0: fox",
    ]


@given(SEED_STRATEGY, st.integers(2, 4))
def test_scores_agree_with_scikit_learn(seed, class_count):
    rng = np.random.default_rng(seed)
    gold = np.array(list("abcd"))[np.r_[:class_count, rng.integers(class_count, size=20)]]
    # Few distinct logits make ties common.
    probabilities = special.softmax(rng.integers(3, size=(len(gold), class_count)), axis=1)
    scores = probabilities[:, 1] if class_count == 2 else probabilities
    for predictions in (probabilities, scores):
        assert metrics.log_loss(gold, predictions) == pytest.approx(
            reference.log_loss(gold, probabilities)
        )
        assert metrics.roc_auc(gold, predictions) == pytest.approx(
            reference.roc_auc_score(gold, scores, multi_class="ovr")
        )


def test_log_loss_is_not_clipped():
    assert metrics.log_loss([0, 1], [0, 1]) == 0
    assert metrics.log_loss([0, 1], [0, 0]) == math.inf
    assert metrics.log_loss([1], [1e-300]) == pytest.approx(300 * math.log(10))
    assert_allclose(metrics.log_loss([0], [1e-30]), 1e-30)


def test_labels_argument_sets_column_order():
    probabilities = [[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]
    expected = -math.log(0.3 * 0.8) / 2
    assert metrics.log_loss(["a", "b"], probabilities, labels=["c", "a", "b"]) == pytest.approx(
        expected
    )
    assert metrics.roc_auc(["ill", "well"], [[9], [2]], labels=["well", "ill"]) == 1


def test_roc_auc_ranks_infinite_scores():
    assert metrics.roc_auc([0, 0, 1, 1], [-np.inf, np.inf, 0, np.inf]) == 2.5 / 4


@pytest.mark.parametrize(
    ("metric", "gold", "values", "message"),
    [
        (metrics.log_loss, [0, 1], [0.5, 1.2], "between 0 and 1, got 1.2 at row 1"),
        (metrics.log_loss, [0, 1], [[0.5, 0.5], [0.5, 0.25]], "sum to 1, got 0.75 at row 1"),
        (metrics.log_loss, [0, 1, 2], [0.1, 0.2, 0.3], "2 classes, but gold has 3"),
        (metrics.log_loss, ["a", "a"], [0.1, 0.2], "labels="),
        (metrics.log_loss, [0.2, 0.9], [0, 1], "gold has 0.2"),
        (metrics.log_loss, [0, 1], [0.5], "same length"),
        (metrics.log_loss, [0], 0.5, "must have shape"),
        (metrics.roc_auc, [1, 1], [0.1, 0.2], "none of 0"),
        (metrics.roc_auc, [0, 1], [0.1, None], "missing.*row 1"),
        (metrics.roc_auc, [0, 1], np.ma.array([1, 2], mask=[0, 1]), "missing.*row 1"),
        (metrics.roc_auc, [0, 1], [0.1, pd.NA], "none missing"),
        (metrics.roc_auc, [0, 1], ["0", "1"], "real numbers"),
    ],
)
def test_invalid_scores_raise_descriptive_error(metric, gold, values, message):
    with pytest.raises(ValueError, match=message):
        metric(gold, values)


MATRIX_FORMATS = [np.array, sparse.csr_array, sparse.coo_array, sparse.csc_matrix]


@given(SEED_STRATEGY, st.sampled_from(MATRIX_FORMATS), st.sampled_from(MATRIX_FORMATS))
def test_cosine_agrees_with_scikit_learn(seed, a_format, b_format):
    rng = np.random.default_rng(seed)
    a = rng.integers(-1, 3, size=(4, 3))
    b = rng.normal(size=(5, 3))
    a[seed % 4] = 0
    actual = metrics.cosine_similarity(a_format(a), b_format(b))
    assert type(actual) is np.ndarray
    assert_allclose(actual, pairwise.cosine_similarity(a, b), atol=1e-14)
    assert_allclose(
        metrics.cosine_similarity(a_format(a)), pairwise.cosine_similarity(a), atol=1e-14
    )


@pytest.mark.parametrize("matrix_format", [np.array, sparse.coo_array])
class TestCosineOfVectors:
    def test_zero_vector_gives_zero(self, matrix_format):
        assert metrics.cosine_similarity(matrix_format([0, 0]), matrix_format([1, 1])) == 0

    @pytest.mark.parametrize("scale", [1e200, 4e307, 1e-200, 5e-324])
    def test_extreme_magnitudes_do_not_overflow_or_underflow(self, matrix_format, scale):
        a = matrix_format([3 * scale, 4 * scale])
        b = matrix_format([4 * scale, 3 * scale])
        assert metrics.cosine_similarity(a, b) == pytest.approx(24 / 25)

    def test_vector_argument_adds_no_result_axis(self, matrix_format):
        vector = matrix_format([3, 4])
        matrix = matrix_format([[1, 0], [0, 2], [-3, -4]])
        assert type(metrics.cosine_similarity(vector, vector)) is float
        assert metrics.cosine_similarity(vector, matrix) == pytest.approx([0.6, 0.8, -1])
        assert metrics.cosine_similarity(matrix, vector) == pytest.approx([0.6, 0.8, -1])

    @pytest.mark.parametrize(
        ("a", "message"),
        [([1, 2, 3], "same length"), ([1, np.nan], "finite"), ([1j, 1], "real numbers")],
    )
    def test_invalid_vectors_raise_descriptive_error(self, matrix_format, a, message):
        with pytest.raises(ValueError, match=message):
            metrics.cosine_similarity(matrix_format(a), [1, 1])


def test_cosine_never_exceeds_one():
    assert metrics.cosine_similarity(np.random.default_rng(0).random((50, 7))).max() == 1


def test_cosine_sums_duplicate_sparse_entries_without_modifying_input():
    with_duplicates = sparse.csr_array(([1.0, 2.0, 4.0], [0, 0, 1], [0, 3]), shape=(1, 2))
    assert metrics.cosine_similarity(with_duplicates, [1, 0]) == pytest.approx([0.6])
    assert with_duplicates.data.tolist() == [1, 2, 4]


def test_read_only_arguments_are_accepted():
    gold = np.array([1, 0, 1])
    scores = np.array([0.9, 0.2, 0.4])
    gold.flags.writeable = scores.flags.writeable = False
    assert metrics.f1(gold, gold) == metrics.roc_auc(gold, scores) == 1
    assert metrics.cosine_similarity(scores, scores) == pytest.approx(1)
