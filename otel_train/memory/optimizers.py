"""Works out the state that the optimizers have yet to make, and the temporaries of their step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_train.memory import storages
from otel_train.memory.census import Census
from otel_train.memory.heap import tensors_under
from otel_train.passive import contents, entries, fields, package_of

# For torch's optimizers, in copies of the weights: the state, and the temporaries of a step with `foreach`.
_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "SparseAdam"), (2, 1)),
    **dict.fromkeys(("RAdam", "Adamax", "Adadelta", "Rprop"), (2, 2)),
    **dict.fromkeys(("RMSprop", "ASGD", "Muon"), (1, 1)),
    "Adagrad": (1, 2),
    "Adafactor": (0, 2),
    "SGD": (0, 0),
}
_MORE_STATE = ("amsgrad", "centered", "momentum")  # Each of these options adds a copy.
_UNKNOWN = (2, 1)  # Any other optimizer is allowed as much as Adam, in 32 bits.
_ONE_AT_A_TIME = 3  # Copies of the largest weight, in a step without `foreach`.


class Update(NamedTuple):
    """The bytes that the optimizers' steps take beyond what exists."""

    new_state: int = 0
    temporaries: int = 0
    is_exact: bool = True  # It is False if there is an optimizer that we do not know.
    may_fuse: bool = False  # Whether `fused=True` would do without the temporaries.
    largest_weight: int = 0


def update_of(census: Census, *, has_stepped: bool) -> Update:
    new_state: dict[int, int] = {}  # By weight, since a retry may have left an optimizer behind for the collector.
    temporaries, is_exact, may_fuse, largest = 0, True, False, 0
    for optimizer in census.optimizers:
        name, state = _torch_name(optimizer), {id(key): v for key, v in entries(fields(optimizer).get("state")).items()}
        is_exact &= name is not None
        for group in map(entries, contents(fields(optimizer).get("param_groups"))):
            sizes = dict(_sizes(group, census, in_32_bits=name is None))
            copies, in_step = _COPIES[name] if name else _UNKNOWN
            copies += sum(_is_on(group.get(option)) for option in _MORE_STATE) if name not in (None, "Muon") else 0
            in_step += _is_on(group.get("weight_decay")) and name != "AdamW"
            for key, size in sizes.items():
                made = sum(map(storages.own_bytes, tensors_under(state.get(key), 2)))
                new_state[key] = 0 if has_stepped and state else max(copies * size - made, 0)
            largest = max([largest, *sizes.values()])
            if group.get("fused") is not True:
                is_default = group.get("foreach") is None and census.place.type != "cpu" and name != "Adafactor"
                at_once = is_default or group.get("foreach") is True
                one = _ONE_AT_A_TIME * max(sizes.values(), default=0) * bool(in_step)
                temporaries = max(temporaries, in_step * sum(sizes.values()) if at_once else one)
                may_fuse |= name in ("Adam", "AdamW")
    return Update(sum(new_state.values()), temporaries, is_exact, may_fuse, largest)


def _torch_name(optimizer: Any) -> str | None:
    kind = type(optimizer)
    return kind.__name__ if package_of(kind) == "torch" and kind.__name__ in _COPIES else None


def _is_on(option: object) -> bool:
    return type(option) in (bool, int, float) and bool(option)


def _sizes(group: dict[str, Any], census: Census, *, in_32_bits: bool) -> Iterator[tuple[int, int]]:
    """Yield the id and the bytes of each weight of the group that is trained on the census's device."""
    for weight in contents(group.get("params")):
        parts = [part for part in storages.dense_parts(weight) if storages.lies_on(part, census.place)]
        if parts and storages.takes_gradient(weight):
            widening = max(4 // storages.dtype_of(parts[0]).itemsize, 1) if in_32_bits else 1
            yield id(weight), widening * sum(map(storages.own_bytes, parts))
