"""What a parameter's dotted name says about its role and its layer."""

import re
from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import takewhile

from optdsl.compiler import Role

ROLE_GLOBS: dict[str, Role] = {
    **dict.fromkeys(("*lm_head*", "*embed_out*", "*unembed*", "*classifier*"), "head"),
    **dict.fromkeys(("head", "head.*", "output", "output.*"), "head"),
    **dict.fromkeys(("*[eE]mbed*", "*wte*", "*wpe*", "*_emb", "*_emb.*", "emb.*"), "embedding"),
}
"""The first glob that a name matches gives its role."""
_OUTER_HEAD_GLOBS = ("*[._]head", "*[._]head.*", "*.output.*", "*output_layer.*")
"""These match heads only outside the layers: BERT has `layer.0.output.dense.weight`."""
_ROLE_WORD = re.compile("head|output|classifier|[eE]mb|w[tp]e")
"""Every glob above contains one of these, and most names do not."""
_NUMBER = re.compile(r"[0-9]{1,9}")


def find_role_glob(name: str, is_in_layer: bool) -> tuple[Role, str | None]:
    """Return the role that `name` suggests, and the glob that it matches unless it is hidden."""
    if not _ROLE_WORD.search(name):
        return "hidden", None
    for glob, role in ROLE_GLOBS.items():
        if fnmatchcase(name, glob):
            return role, glob
    for glob in () if is_in_layer else _OUTER_HEAD_GLOBS:
        if fnmatchcase(name, glob):
            return "head", glob
    return "hidden", None


def list_deciding_globs(name: str) -> list[str]:
    """Return globs such that a name which matches the same ones has the role of `name`."""
    _, matched_glob = find_role_glob(name, is_in_layer=bool(find_layer_numbers([name])))
    globs = list(takewhile(lambda glob: glob != matched_glob, ROLE_GLOBS))
    return [*globs, matched_glob] if matched_glob else globs


def find_layer_numbers(names: Collection[str]) -> dict[str, int]:
    """Return the first number of each name that has one.

    A number in the name of a model, as in `gpt2.h.0.weight`, is skipped: such a component has no
    sibling with another number, and contains a list.
    """
    sibling_numbers = defaultdict[tuple[int, str], set[str]](set)
    prefix_ids: dict[tuple[int, str], int] = {}
    list_owners: set[int] = set()
    candidates: dict[str, list[tuple[int, set[str], int]]] = {}
    for name in names:
        prefix_id, candidates[name], named_ids = 0, [], list[int]()
        for component in name.split("."):
            parent_id = prefix_id
            prefix_id = prefix_ids.setdefault((parent_id, component), len(prefix_ids) + 1)
            if match := _NUMBER.search(component):
                siblings = sibling_numbers[parent_id, component[: match.start()]]
                siblings.add(match[0])
                candidates[name].append((prefix_id, siblings, int(match[0])))
                if match[0] == component:
                    list_owners.update(named_ids)
                    named_ids.clear()
                else:
                    named_ids.append(prefix_id)
    return {
        name: number
        for name, numbers in candidates.items()
        for prefix_id, siblings, number in reversed(numbers)
        if len(siblings) > 1 or prefix_id not in list_owners
    }
