"""Extraction and parsing of random terms in lme4's bar notation, such as `(1 + x | g)`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxml.formula.parsing import (
    DotColumns,
    Expression,
    FormulaSide,
    mask_quotes,
    parse_one_sided_formula,
)


class RandomTermSpec(NamedTuple):
    """A parsed random term with one grouping factor.

    Attributes:
        effects_side: The terms before the bar, which the random effects multiply.
        group_keys: The expressions whose values together identify a group.
        is_correlated: True for `|` and False for `||`.
    """

    effects_side: FormulaSide
    group_keys: tuple[Expression, ...]
    is_correlated: bool

    @property
    def group_name(self) -> str:
        return ":".join(key.text for key in self.group_keys)

    @property
    def side_with_group_keys(self) -> FormulaSide:
        return self.effects_side._replace(
            expressions=(*self.effects_side.expressions, *self.group_keys)
        )


def split_random_terms(formula: str) -> tuple[str, list[RandomTermSpec]]:
    """Return the fixed-effects formula, and a spec for each grouping factor of each random term."""
    if not isinstance(formula, str) or "|" not in formula:
        return formula, []
    masked_formula = mask_quotes(formula)
    specs = []
    # The formula up to `previous_stop`, with a NUL placeholder for each random term.
    template = ""
    previous_stop = 0
    for start, stop, top_level_text in _iter_outer_parentheses(masked_formula):
        prefix = masked_formula[:start].rstrip()
        suffix = masked_formula[stop:].lstrip()
        if "|" not in top_level_text or re.search(r"[\w.\])]$", prefix):
            continue
        if prefix[-1:] not in ("", "~", "+") or suffix[:1] not in ("", "+", "-") or "~" in suffix:
            raise ValueError(f"in {formula!r}, {formula[start:stop]} must be added on the right")
        specs += _parse_random_term(formula[start:stop], top_level_text)
        template = template + formula[previous_stop:start] + "\0"
        previous_stop = stop
    # A leading random term is replaced by an intercept, which later terms may still remove.
    fixed_formula = re.sub(r"\+\s*\0", "", template + formula[previous_stop:]).replace("\0", "1")
    return fixed_formula, specs


def _iter_outer_parentheses(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, stop and text of each outermost pair, with nested brackets as spaces."""
    depth = 0
    start = 0
    top_level_text = ""
    for index, character in enumerate(text):
        if not depth:
            start = index
            top_level_text = ""
        depth += character in "([{"
        top_level_text += character if depth == 1 else " "
        depth -= character in ")]}"
        if character == ")" and not depth:
            yield start, index + 1, top_level_text


def _parse_random_term(text: str, top_level_text: str) -> list[RandomTermSpec]:
    """Parse `text`. `top_level_text` is the same span with quotes and nested brackets masked."""
    bar_matches = list(re.finditer(r"\|\|?", top_level_text))
    effects_text = text[1 : bar_matches[0].start()].strip()
    groups_text = text[bar_matches[0].end() : -1].strip()
    if len(bar_matches) > 1 or not (effects_text and groups_text):
        raise ValueError(f"cannot read {text}; a random term is like (1 + x | group)")
    effects_side = parse_one_sided_formula(effects_text, DotColumns())
    groups_side = parse_one_sided_formula(f"0 + {groups_text}", DotColumns())
    has_effects = effects_side.expressions or effects_side.has_intercept
    if not has_effects or groups_side.has_intercept or not groups_side.expressions:
        raise ValueError(f"{text} needs an effect before its bar, and a grouping column after it")
    keys_by_text = {key.text: key for key in groups_side.expressions}
    return [
        RandomTermSpec(
            effects_side,
            group_keys=tuple(keys_by_text[factor.expr] for factor in term.factors),
            is_correlated=bar_matches[0][0] == "|",
        )
        for term in groups_side.terms
    ]
