"""Tokenisation, sparse word counts, elongated words and keyword rules, for text in any script."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np
from scipy import sparse

from jaxml.data.containers import is_series
from jaxml.data.conversion import convert_to_array

__all__ = ["KeywordClassifier", "Vocabulary", "elongated_words", "tokenize"]


def tokenize(text: str, *, shorten_to: int | None = None) -> list[str]:
    """Split a text into tokens: runs of letters and digits, with their combining marks.

    >>> tokenize("Sooooo GOOD, Straße!", shorten_to=1)
    ['so', 'good', 'strasse']

    Args:
        text: One string.
        shorten_to: 1 or 2 shortens each run of three or more of the same letter to that length.
            None keeps such runs.

    Returns:
        The tokens in order, case-folded and in Unicode normal form NFC.

    Raises:
        ValueError: If `text` is not a string, or `shorten_to` is not 1, 2 or None.
    """
    _check_text(text)
    _check_shorten_to(shorten_to)
    if shorten_to is not None:
        # Shorten before case folding, which can create a run: "Maßstab" becomes "massstab".
        text = _compile_run_pattern().sub(r"\1" * shorten_to, unicodedata.normalize("NFC", text))
    return _compile_word_pattern().findall(_fold_case(text))


def elongated_words(text: str) -> list[str]:
    """Find the words that have a run of three or more of the same letter, ignoring case.

    >>> elongated_words("Sooooo good, so GOoOD")
    ['Sooooo', 'GOoOD']

    Args:
        text: One string.

    Returns:
        The words in order, without case folding or normalisation.

    Raises:
        ValueError: If `text` is not a string.
    """
    _check_text(text)
    # A single pattern for the whole word would rescan it from each letter, in quadratic time.
    return list(filter(_compile_run_pattern().search, _compile_word_pattern().findall(text)))


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """The words that label the columns of a count matrix, and the tokenisation option for it.

    >>> vocabulary = Vocabulary.from_texts(["the cat", "the dog"])
    >>> vocabulary.words
    ('cat', 'dog', 'the')
    >>> vocabulary.counts(["The cat saw the bird"]).toarray().tolist()
    [[1, 0, 2]]

    Attributes:
        words: The distinct tokens, in column order. The constructor accepts any ordered iterable.
        shorten_to: The option of `tokenize` that `counts` uses.

    Raises:
        ValueError: If `words` is empty, has a duplicate or has a word that `tokenize` would change,
            or `shorten_to` is not 1, 2 or None.
    """

    words: tuple[str, ...]
    shorten_to: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_shorten_to(self.shorten_to)
        object.__setattr__(self, "words", tuple(_iter_texts(self.words, "words")))
        if not self.words:
            raise ValueError("the vocabulary has no words")
        for word, occurrence_count in Counter(self.words).items():
            if occurrence_count > 1:
                raise ValueError(f"words has {word!r} more than once")
            if tokenize(word) != [word]:
                raise ValueError(
                    f"{word!r} would never be counted: it is tokenised as {tokenize(word)}"
                )

    @classmethod
    def from_texts(
        cls, texts: Iterable[str], *, min_count: int = 1, shorten_to: int | None = None
    ) -> Self:
        """Build a vocabulary from the tokens of `texts`.

        Args:
            texts: A list, series or other ordered iterable of strings.
            min_count: The minimum number of occurrences of a word, summed over all texts.
            shorten_to: As for `tokenize`.

        Returns:
            A vocabulary whose words are sorted.

        Raises:
            ValueError: If `texts` is not an ordered iterable of strings, `shorten_to` is invalid,
                or no word occurs `min_count` times.
        """
        word_counts: Counter[str] = Counter()
        for text in _iter_texts(texts, "texts"):
            word_counts.update(tokenize(text, shorten_to=shorten_to))
        words = sorted(word for word, count in word_counts.items() if count >= min_count)
        if not words:
            raise ValueError(f"texts has no words that occur at least min_count={min_count} times")
        return cls(tuple(words), shorten_to=shorten_to)

    def counts(self, texts: Iterable[str]) -> sparse.csr_array:
        """Count the occurrences of each word in each text, ignoring tokens that are not in `words`.

        Args:
            texts: A list, series or other ordered iterable of strings.

        Returns:
            A sparse integer matrix of shape (texts, words).

        Raises:
            ValueError: If `texts` is not an ordered iterable of strings.
        """
        column_indices: list[int] = []
        row_offsets = [0]
        index_by_word = self._column_index_by_word
        for text in _iter_texts(texts, "texts"):
            tokens = tokenize(text, shorten_to=self.shorten_to)
            column_indices += [index_by_word[token] for token in tokens if token in index_by_word]
            row_offsets.append(len(column_indices))
        # scikit-learn's liblinear and saga solvers accept only 32-bit indices.
        index_dtype = np.int32 if len(column_indices) <= np.iinfo(np.int32).max else np.int64
        ones = np.ones(len(column_indices), dtype=np.int64)
        matrix = sparse.csr_array(
            (ones, np.array(column_indices, index_dtype), np.array(row_offsets, index_dtype)),
            shape=(len(row_offsets) - 1, len(self)),
        )
        matrix.sum_duplicates()
        return matrix

    @cached_property
    def _column_index_by_word(self) -> dict[str, int]:
        return {word: column_index for column_index, word in enumerate(self.words)}

    def __len__(self) -> int:
        return len(self.words)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self)} words>"


class KeywordClassifier:
    """A classifier that labels a text by the first rule that has a keyword in it, ignoring case.

    >>> pets = KeywordClassifier({"cat": ["cat", "kitten"], "dog": "dog"}, default="other")
    >>> pets.predict(["Dog bites cat", "A dog", "A category"]).tolist()
    ['cat', 'dog', 'other']

    Args:
        rules: One keyword or several for each label, in order of priority. A keyword may be a
            phrase.
        default: The label of a text that matches no rule.
        whole_words: If True, keywords match whole tokens. If False, they match any substring,
            including symbols.

    Raises:
        ValueError: If the labels and `default` mix strings with other types, or a keyword is not a
            string, is blank, or has no token while `whole_words` is True.
    """

    def __init__(
        self,
        rules: Mapping[Any, str | Iterable[str]],
        default: Any = "other",
        *,
        whole_words: bool = True,
    ) -> None:
        labels = [*rules, default]
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError(f"the rules' labels and default must be of one kind, got {labels}")
        self._labels = np.array(labels)
        self._text_normaliser = _join_tokens if whole_words else _fold_case
        self._keywords_by_rule = [
            self._normalise_keywords(label, keywords) for label, keywords in rules.items()
        ]

    def predict(self, texts: Iterable[str]) -> np.ndarray:
        """Classify each of `texts`.

        Args:
            texts: A list, series or other ordered iterable of strings.

        Returns:
            One label per text.

        Raises:
            ValueError: If `texts` is not an ordered iterable of strings.
        """
        rule_indices = [self._find_first_rule_index(text) for text in _iter_texts(texts, "texts")]
        return self._labels[rule_indices]

    def _normalise_keywords(self, label: Any, keywords: str | Iterable[str]) -> list[str]:
        keyword_list = [keywords] if isinstance(keywords, str) else list(keywords)
        normalised_keywords = [
            self._text_normaliser(keyword)
            for keyword in _iter_texts(keyword_list, f"rules[{label!r}]")
        ]
        for keyword, normalised_keyword in zip(keyword_list, normalised_keywords, strict=True):
            if not normalised_keyword.strip():
                raise ValueError(
                    f"the keyword {keyword!r} for {label!r} contains no word; "
                    "to match symbols, use whole_words=False"
                )
        return normalised_keywords

    def _find_first_rule_index(self, text: str) -> int:
        """Return the index of the first matching rule, or else that of `default` in `_labels`."""
        normalised_text = self._text_normaliser(text)
        for rule_index, keywords in enumerate(self._keywords_by_rule):
            if any(keyword in normalised_text for keyword in keywords):
                return rule_index
        return len(self._keywords_by_rule)


def _join_tokens(text: str) -> str:
    """Put a space on each side of every token, so that a substring search matches whole tokens."""
    return f" {' '.join(tokenize(text))} "


def _fold_case(text: str) -> str:
    # Unicode's canonical caseless matching folds the decomposed form.
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    alphanumeric = r"[^\W_]"
    mark = _build_mark_pattern()
    # Persian and Indic scripts put zero-width joiners and non-joiners inside words.
    joiner = "[\u200c\u200d]"
    return re.compile(f"{alphanumeric}+(?:(?:{mark}|{joiner}(?={alphanumeric})){alphanumeric}*)*")


@cache
def _compile_run_pattern() -> re.Pattern[str]:
    """Return a pattern for a letter and its marks (group 1), followed by two or more repeats."""
    mark = _build_mark_pattern()
    return re.compile(rf"([^\W\d_]{mark}*)(?i:\1){{2,}}(?!{mark})")


@cache
def _build_mark_pattern() -> str:
    """Return a pattern for one combining mark, such as a Devanagari vowel sign.

    `\\w` does not match combining marks.
    """
    code_points = [
        code for code in range(sys.maxunicode + 1) if unicodedata.category(chr(code))[0] == "M"
    ]
    # In a run of consecutive code points, the code point minus its index is constant.
    runs = (list(run) for _, run in groupby(enumerate(code_points), lambda pair: pair[1] - pair[0]))
    ranges = "".join(f"{chr(run[0][1])}-{chr(run[-1][1])}" for run in runs)
    # The lookahead rejects ASCII spaces and punctuation without testing them against every range.
    return rf"(?:(?![\x00-\x7f])[{ranges}])"


def _iter_texts(texts: Iterable[str], name: str) -> Iterator[str]:
    """Yield the strings of `texts`, or raise a ValueError that refers to it as `name`."""
    # Iterating over a string, mapping or frame yields characters or keys, and a set has no order.
    if isinstance(texts, str | bytes):
        raise ValueError(f"{name} must be a list of strings, got one string; wrap it in a list")
    if isinstance(texts, Mapping | Set) or len(getattr(texts, "shape", [0])) != 1:
        raise ValueError(
            f"{name} must be a list or a single column of strings, got {type(texts).__name__}"
        )
    for row_index, text in enumerate(convert_to_array(name, texts) if is_series(texts) else texts):
        if not isinstance(text, str):
            raise ValueError(
                f"{name} must hold strings, with none missing, got {text!r:.60} at row {row_index}"
            )
        yield text


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise ValueError(f"text must be one string, got {text!r:.60}")


def _check_shorten_to(shorten_to: int | None) -> None:
    if isinstance(shorten_to, bool) or shorten_to not in (None, 1, 2):
        raise ValueError(f"shorten_to must be 1, 2 or None, got {shorten_to!r}")
