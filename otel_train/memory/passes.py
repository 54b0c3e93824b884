"""Keeps what one watched pass has shown, for the account of a step's peak and for a later forecast."""

from collections import Counter
from dataclasses import dataclass, replace

from otel_train.counting.layers import all_weights, weights_of
from otel_train.memory import storages
from otel_train.memory.census import Census
from otel_train.memory.footprint import Footprint, of_the_batch
from otel_train.memory.kept import Baseline
from otel_train.memory.trail import Trail
from otel_train.memory.workload import Workload
from otel_train.record.memory import KINDS, Kind


@dataclass
class WatchedPass:
    """The sums of the census that was taken as its backward pass began, and how far that pass then rose."""

    workload: Workload
    kinds: Counter[Kind]
    hidden: int  # Allocated before the pass, and out of the census's sight, as DDP's buckets are.
    given_back: int
    footprint: Footprint
    baseline: Baseline
    gradients: "Gradients"
    compares_rows: bool = False  # As a contrastive loss does.
    excess: float = 0  # By how much the peak was above what the footprint and the gradients explain.
    overlaps: bool = False  # Whether the gradients came while most activations were still there.

    @classmethod
    def of(cls, census: Census, workload: Workload, trail: Trail, start: int, allocated: int) -> "WatchedPass":
        """`start` and `allocated` are the allocator's counts as the pass began and now."""
        kinds = census.by_kind()
        hidden, unseen = hidden_in_forward(census, start, allocated)
        kinds.update(other=hidden, activations=unseen)
        footprint = Footprint.found(census, workload, unseen)
        footprint = replace(footprint, recomputed=max(trail.checkpoints.values(), default=0))
        gradients = Gradients.of(census, workload)
        watched = cls(workload, kinds, hidden, census.given_back, footprint, Baseline(census.blocks), gradients)
        squares = {
            shape[0]
            for block in of_the_batch(census, workload)
            if len(shape := block.shape) == 2 and shape[0] == shape[1]
        }
        watched.compares_rows = any(
            side > 1 and side % rows == 0 for side in squares for rows in workload.shape[:1] if rows
        )
        return watched

    def ended(self, trail: Trail) -> None:
        rise = (
            trail.highest - self.given_back - self.kinds.total() - self.footprint.transient - self.gradients.in_flight
        )
        self.overlaps = rise > 0
        self.excess = max(rise - max(self.gradients.whole - self.kinds["gradients"], 0), 0)

    def kinds_at_peak(self, trail: Trail, gradients_at_start: int) -> dict[Kind, int]:
        peak = trail.highest - self.given_back
        if (kinds := trail.kinds_in_backward) is not None:
            kinds["other"] -= self.given_back
            return adding_up_to(peak, kinds, rest="temporary")
        kinds = self.kinds.copy()  # The peak was in forward, before any gradients were zeroed.
        kinds["gradients"] += max(min(gradients_at_start - kinds["gradients"], peak - kinds.total()), 0)
        return adding_up_to(peak, kinds, rest="logits" if kinds["logits"] > kinds["activations"] else "activations")

    def kinds_in_update(self, allocated: int, temporaries: int) -> dict[Kind, int]:
        """Return the kinds at the peak of an optimizer's step, which has left `allocated` bytes."""
        kinds = Counter[Kind]({kind: self.kinds[kind] for kind in ("weights", "optimizer")})
        kinds["gradients"] = max(self.kinds["gradients"], self.gradients.whole)
        kinds["kv_cache"] = min(self.kinds["kv_cache"], max(allocated - self.given_back - kinds.total(), 0))
        left = adding_up_to(allocated - self.given_back, kinds, rest="other")
        return left | {"temporary": temporaries}


@dataclass(frozen=True)
class Gradients:
    """The bytes of the gradients once all of them exist."""

    whole: int
    in_flight: int  # A weight's gradient is made before it is added to what is there, and a tied one's twice.

    @classmethod
    def of(cls, census: Census, workload: Workload | None) -> "Gradients":
        parameters = set(map(id, census.parameters))
        optimized = (weight for optimizer in census.optimizers for weight in weights_of(optimizer))
        weights = [weight for weight in optimized if id(weight) in parameters]
        if not weights and workload is not None:  # The optimizer has master copies, or there is none.
            weights = list(all_weights(workload.model.module()))
        parts = (part for w in weights if storages.takes_gradient(w) for part in storages.dense_parts(w))
        sizes = {id(part): storages.own_bytes(part) for part in parts if storages.lies_on(part, census.place)}
        return cls(sum(sizes.values()), min(2 * max(sizes.values(), default=0), sum(sizes.values())))


def hidden_in_forward(census: Census, start: int, allocated: int) -> tuple[int, int]:
    """Split what the census has not found into what was there at the pass's `start`, and what the pass has added."""
    blocks = census.blocks.values()
    resident = sum(block.size for block in blocks if block.is_kept or block.kind not in ("activations", "logits"))
    unseen = max(allocated - census.given_back - sum(block.size for block in blocks), 0)
    earlier = min(max(start - census.given_back - resident, 0), unseen)
    return earlier, unseen - earlier


def adding_up_to(total: int, kinds: Counter[Kind], rest: Kind) -> dict[Kind, int]:
    """Return all the kinds, with any shortfall under `rest`. If they come to too much, the last ones are cut."""
    found, left = {}, max(total, 0)
    for kind in KINDS:
        found[kind] = min(max(kinds[kind], 0), left)
        left -= found[kind]
    return found | {rest: found[rest] + left}
