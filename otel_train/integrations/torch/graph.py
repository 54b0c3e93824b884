"""Looks over one autograd graph for the shapes that make backward slow. A stack cannot see inside it."""

import math
from collections import Counter
from typing import Any

from otel_train import names

_MAX_NODES = 20_000
_SLICES = ("SelectBackward0", "SliceBackward0")
_LOOKUPS = ("EmbeddingBackward0", "EmbeddingBagBackward0")
_MANY_SLICES = 32
_MANY_ROWS = 50_000


def slow_shape(root: Any) -> str | None:
    """Return the name of the slow pattern in the graph behind `root`, or None.

    It reads no saved tensor, since that could set off a recomputation.
    """
    users: dict[Any, list[Any]] = {root: []}
    nodes, slices = [root], Counter[tuple[Any, int]]()  # Of each tensor, which is one output of a node.
    for node in nodes:
        if len(nodes) > _MAX_NODES:
            break
        for source, output in node.next_functions:
            if source is not None:
                slices[source, output] += type(node).__name__ in _SLICES
                if source not in users:
                    nodes.append(source)
                users.setdefault(source, []).append(node)
    if max(slices.values(), default=0) >= _MANY_SLICES:
        return names.SLICED_IN_A_LOOP
    sizes = {node: math.prod(node.variable.shape) for node in users if type(node).__name__ == "AccumulateGrad"}
    in_tables = sum(size for node, size in sizes.items() if _is_dense_table(node, users[node]))
    return names.DENSE_EMBEDDING if in_tables > 0.75 * sum(sizes.values()) else None


def _is_dense_table(weight: Any, users: list[Any]) -> bool:
    """Return whether the weight is a large table that is only used for lookups with dense gradients."""
    is_looked_up = all(type(user).__name__ in _LOOKUPS and not user._saved_sparse for user in users)
    return bool(users) and is_looked_up and weight.variable.shape[0] >= _MANY_ROWS
