"""The conditional modes of a mixed fit, and the method that integrated its effects out."""

import numpy as np

from jaxml.mixed.effects import RandomEffects
from jaxml.mixed.marginal.rule import QuadratureRule
from jaxml.mixed.method import IntegrationMethod
from jaxml.mixed.terms import GroupData, get_random_terms
from jaxml.models.model import Model
from jaxml.runtime.arrays import Array
from jaxml.storage.labels import decode_label_array, encode_label_array
from jaxml.storage.records import (
    Record,
    check_known_state,
    encode_number,
    get_array,
    get_items,
    get_value,
)


def encode_random_effects(effects: RandomEffects) -> Record:
    method = effects.method
    check_known_state(effects, [RandomEffects], "terms groups modes conditional_sds method")
    check_known_state(
        method, [IntegrationMethod], "rule is_joint is_reml estimated_error max_error"
    )
    check_known_state(method.rule, [QuadratureRule], "node_counts max_joint_width")
    error = method.estimated_error
    return {
        "terms": [
            {
                "levels": encode_label_array(group.levels),
                "modes": np.asarray(modes),
                "standard_deviations": np.asarray(standard_deviations),
            }
            for group, modes, standard_deviations in zip(
                effects.groups, effects.modes, effects.conditional_sds, strict=True
            )
        ],
        "nodes": list(map(int, method.rule.node_counts)),
        "max_joint_effects": int(method.rule.max_joint_width),
        "joint": bool(method.is_joint),
        "error": None if error is None else encode_number(error),
        "max_error": encode_number(method.max_error),
    }


def decode_random_effects(record: Record, model: Model, is_restricted: bool) -> RandomEffects:
    terms = get_random_terms(model)
    groups = []
    modes = []
    standard_deviations = []
    for term, stored in zip(terms, record["terms"], strict=True):
        effect_count = len(term.effect_labels)
        modes.append(get_array(stored, "modes", "f", None, effect_count))
        standard_deviations.append(get_array(stored, "standard_deviations", "f", *modes[-1].shape))
        levels: Array = decode_label_array(stored["levels"], len(modes[-1]))
        groups.append(GroupData(levels, np.zeros(0, int), np.zeros((0, effect_count))))
    method = IntegrationMethod(
        rule=QuadratureRule(
            get_items(record, "nodes", int), get_value(record, "max_joint_effects", int)
        ),
        is_joint=get_value(record, "joint", bool),
        is_reml=is_restricted,
        estimated_error=None if record["error"] is None else float(record["error"]),
        max_error=float(record["max_error"]),
    )
    return RandomEffects(terms, groups, modes, standard_deviations, method)
