import pickle
import unicodedata
from itertools import groupby

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.feature_extraction.text import CountVectorizer

from jaxml.text import KeywordClassifier, Vocabulary, elongated_words, tokenize

MULTILINGUAL_TEXT_STRATEGY = st.text("aAoOßİΣςǰéeかक1 _'\u0301\u0345\u093f\u094d\u200d")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("I paid £20, twice!", ["i", "paid", "20", "twice"]),
        ("cat's snake_case", ["cat", "s", "snake", "case"]),
        ("CAFE\u0301 café cafe", ["café", "café", "cafe"]),
        ("Straße STRASSE", ["strasse", "strasse"]),
        ("हिन्दी भाषा।", ["हिन्दी", "भाषा"]),
        ("தமிழ் மொழி", ["தமிழ்", "மொழி"]),
        ("\u0645\u06cc\u200c\u0631\u0648\u0645", ["\u0645\u06cc\u200c\u0631\u0648\u0645"]),
        ("\U00011013\U00011038", ["\U00011013\U00011038"]),
        ("❤\ufe0f \u0301 ...", []),
        ("", []),
    ],
)
def test_tokenize_returns_expected_tokens(text, tokens):
    assert tokenize(text) == tokens


@given(MULTILINGUAL_TEXT_STRATEGY, st.sampled_from([None, 1, 2]))
def test_tokenize_ignores_normal_form_and_is_idempotent(text, shorten_to):
    tokens = tokenize(text, shorten_to=shorten_to)
    assert tokenize(unicodedata.normalize("NFD", text), shorten_to=shorten_to) == tokens
    assert tokenize(" ".join(tokens)) == tokens


def test_shorten_to_affects_only_runs_of_three_or_more_letters():
    text = "SoOooo coool, good 1000 Maßstab e\u0301éé"
    assert tokenize(text, shorten_to=1) == ["so", "col", "good", "1000", "massstab", "é"]
    assert tokenize(text, shorten_to=2) == ["soo", "cool", "good", "1000", "massstab", "éé"]


@pytest.mark.parametrize("shorten_to", [0, 3, True])
def test_shorten_to_must_be_one_or_two(shorten_to):
    with pytest.raises(ValueError, match="shorten_to must be"):
        tokenize("sooo", shorten_to=shorten_to)


@pytest.mark.parametrize("word", ["NOoO", "дааа", "olééé", "ole\u0301e\u0301e\u0301", "नहींहींहीं"])
def test_elongated_words_are_returned_unmodified(word):
    assert elongated_words(f"well, {word}!") == [word]


@pytest.mark.parametrize(
    "text", ["1000", "!!!", "a___b", "oo o", "Maßstab", "cre\u0301ee", "eee\u0301"]
)
def test_other_repeats_are_not_elongation(text):
    assert elongated_words(text) == []


@given(st.text("aAb1 ", min_size=20))
def test_elongated_words_agree_with_counting_runs(text):
    def is_elongated(word):
        return any(key.isalpha() and len(list(run)) > 2 for key, run in groupby(word.lower()))

    assert elongated_words(text) == list(filter(is_elongated, text.split()))


@pytest.mark.parametrize("repeated_substring", ["ab", "aab", "\u0301", "b\u200d"])
def test_long_word_is_scanned_in_linear_time(repeated_substring):
    # A quadratic scan of these would run for many minutes.
    word = "x" + repeated_substring * 100_000
    assert elongated_words(f"{word} {word}zzz") == [word + "zzz"]


@given(st.lists(st.text("abAB1 ,", max_size=12)), st.lists(st.text("abc "), min_size=1))
def test_counts_agree_with_scikit_learn(training_texts, test_texts):
    training_texts = [*training_texts, "a b a"]
    reference = CountVectorizer(token_pattern=r"\w+").fit(training_texts)
    vocabulary = Vocabulary.from_texts(training_texts)
    assert vocabulary.words == tuple(reference.get_feature_names_out())
    for texts in (training_texts, test_texts):
        counts = vocabulary.counts(texts)
        assert counts.format == "csr"
        assert counts.has_canonical_format
        assert_array_equal(counts.toarray(), reference.transform(texts).toarray())


def test_pickle_preserves_vocabulary_options():
    vocabulary = Vocabulary.from_texts(["sooo good", "so bad"], min_count=2, shorten_to=1)
    restored = pickle.loads(pickle.dumps(vocabulary))
    assert restored == Vocabulary(["so"], shorten_to=1)
    assert restored.counts(["Soooooo so good", ""]).toarray().tolist() == [[2], [0]]


@pytest.mark.parametrize("container", [tuple, iter, np.array, pd.Series, pl.Series])
def test_texts_are_accepted_in_any_container(container):
    counts = Vocabulary(["b", "a"]).counts(container(["a a b", "c"]))
    assert counts.toarray().tolist() == [[1, 2], [0, 0]]


def test_empty_input_gives_zero_rows():
    assert Vocabulary(["a"]).counts([]).shape == (0, 1)
    assert KeywordClassifier({"a": "a"}).predict([]).shape == (0,)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("a cat", "one string"),
        (["a", None], "missing.*row 1"),
        (pd.Series(["a", None]), "missing.*row 1"),
        (pl.Series(["a", None]), "missing.*row 1"),
        ([["a", "cat"]], "must hold strings.*row 0"),
        (pd.DataFrame({"text": ["a"]}), "single column"),
        ({"id": "a cat"}, "single column"),
    ],
)
def test_invalid_texts_raise_descriptive_error(texts, message):
    functions = (
        Vocabulary.from_texts,
        Vocabulary(["a"]).counts,
        KeywordClassifier({"a": "a"}).predict,
    )
    for function in functions:
        with pytest.raises(ValueError, match=message):
            function(texts)


@pytest.mark.parametrize("function", [tokenize, elongated_words])
@pytest.mark.parametrize("text", [None, np.nan, ["a"], b"a"])
def test_non_string_text_is_rejected(function, text):
    with pytest.raises(ValueError, match="one string"):
        function(text)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Vocabulary([]), "no words"),
        (lambda: Vocabulary("cat"), "one string"),
        (lambda: Vocabulary(["a", "a"]), "more than once"),
        (lambda: Vocabulary(["New York"]), "never be counted"),
        (lambda: Vocabulary.from_texts(["a b"], min_count=2), "no words"),
        (lambda: KeywordClassifier({"spam": ["£"]}), "whole_words=False"),
        (lambda: KeywordClassifier({"spam": [None]}), "must hold strings"),
        (lambda: KeywordClassifier({1: "win"}), "one kind"),
    ],
)
def test_invalid_vocabularies_and_rules_are_rejected(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


def test_keywords_match_whole_words_and_phrases():
    classifier = KeywordClassifier({1: {"Free entry", "café"}}, default=0)
    texts = ["FREE, entry!", "entry free", "carefree entry", "the CAFE\u0301's door", "cafés", ""]
    assert classifier.predict(texts).tolist() == [1, 0, 0, 1, 0, 0]


def test_keywords_may_match_inside_words():
    classifier = KeywordClassifier({"cat": ["CAT", "猫"], "price": "£"}, whole_words=False)
    texts = ["Category", "我的猫很好", "£5", "act"]
    assert classifier.predict(texts).tolist() == ["cat", "cat", "price", "other"]
