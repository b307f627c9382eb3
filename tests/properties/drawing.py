"""Strategies that start from something valid and damage it, which reaches deeper than noise."""

import copy

from hypothesis import strategies as st

NUMBERS = [0, 1, -1, 2, 3, 129, 2**31, 2**63, -(2**63) - 1, 10**30, 0.5, -0.0, 1e-320, 1e308]


def cut_up(draw, whole):
    """Parts that join to the whole."""
    cuts = sorted(draw(st.lists(st.integers(0, len(whole)), max_size=8)))
    return [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


@st.composite
def spliced(draw, sample, noise):
    """Text or bytes, with up to four short spans replaced by noise or by other spans."""
    for _ in range(draw(st.integers(0, 4))):
        at, other = (draw(st.integers(0, len(sample))) for _ in range(2))
        new = draw(noise | st.just(sample[other : other + 12]))
        sample = sample[:at] + new + sample[at + draw(st.sampled_from([len(new), 0, 9])) :]
    return sample


def walk(value):
    """Every value in a JSON document, the document first."""
    yield value
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from walk(part)


def json_values(keys, words):
    scalars = st.sampled_from([None, True, False, *NUMBERS]) | st.sampled_from(words)
    return st.recursive(
        scalars | st.text(max_size=4),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=4,
    )


@st.composite
def mutated(draw, document, keys, values):
    """A JSON document in which a few entries, at any depth, are replaced, added or removed."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 3))):
        parts = list(walk(document))
        holders = [part for part in parts if part and isinstance(part, dict | list)]
        holder = draw(st.just(document) | st.sampled_from(holders or [document]))
        value = copy.deepcopy(draw(values | st.sampled_from(parts)))
        action = draw(st.sampled_from(["replace", "add", "remove"])) if holder else "add"
        if action != "add":
            place = draw(st.sampled_from(_places(holder)))
            holder[place] = value
            if action == "remove":
                del holder[place]
        elif isinstance(holder, dict):
            holder[draw(keys)] = value
        else:
            holder.append(value)
    return document


def _places(holder):
    return list(holder) if isinstance(holder, dict) else range(len(holder))
