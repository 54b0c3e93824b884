"""Makes the forecast for the call that ran out of memory: a training pass, an update, or a call without gradients."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from otel_train import names
from otel_train.counting.flops import Cost
from otel_train.counting.layers import all_layers, all_weights, children, own_weights, size_of
from otel_train.memory import callers
from otel_train.memory.ahead import Ahead, UnforeseeableError, cast_bytes
from otel_train.memory.census import Census
from otel_train.memory.footprint import Footprint, of_the_batch, tile_bytes_of
from otel_train.memory.forecast import Forecast, advise
from otel_train.memory.optimizers import update_of
from otel_train.memory.passes import Gradients, WatchedPass, hidden_in_forward
from otel_train.memory.trail import Trail
from otel_train.memory.workload import Workload
from otel_train.passive import library_attribute, package_of
from otel_train.phases import TRAINING, phase_named
from otel_train.record.memory import Account, Advice

_WHEN_WRONG = 1.5  # If the error shows a forecast to be too low, the batch is given this much more than it had taken.
# Without gradients, this many tensors are alive at once that are as large as the largest, or as the logits.
_COPIES_OF_LARGEST, _COPIES_OF_LOGITS = 5, 3.5
# FSDP2 gathers one unit while another runs, and reduces the gradients of a third, each through a buffer.
_COPIES_OF_A_UNIT, _COPIES_OF_THE_ROOT = 6, 3


@dataclass
class Situation:
    """What was running at the error."""

    phase: str | None
    requested: int
    workload: Workload | None = None
    running: Collection[int] = ()  # The ids of the modules that were in the middle of a call.
    start: int = 0  # The bytes that were allocated as the pass, or the call without gradients, began.
    trail: Trail | None = None  # Set if this very pass was watched.
    watched: WatchedPass | None = None  # The latest pass that was watched up to its backward.
    has_stepped: bool = False
    overlaps: bool = True  # Whether gradients may be there already as a pass begins.
    is_compiled: bool = False
    frames: Sequence[FrameType] = ()  # Innermost first.
    rows_per_sample: int = 1
    group_size: int = 1
    freed: int | None = 0  # The bytes that were freed between the error and the census. It is None if unknown.

    @property
    def is_training(self) -> bool:
        return self.phase is not None and phase_named(self.phase).stage == TRAINING

    @property
    def hides_graph(self) -> bool:
        """Return whether it is in compiled code or an autograd function, whose tensors have no graph yet."""
        return self.is_compiled or callers.is_inside(self.frames, "torch.autograd.function", "apply")

    @property
    def has_own_batch(self) -> bool:
        """Return whether it is an evaluation or a rollout."""
        return self.phase is not None and phase_named(self.phase).has_own_batch


class Needs:
    """Works out the advice for one error."""

    def __init__(self, census: Census, situation: Situation, account: Account) -> None:
        self._census, self._situation, self._account = census, situation, account
        self._workload, self._kinds = situation.workload, account.by_kind
        self._engine = Counter[str]()
        for block in census.blocks.values():
            self._engine[block.kind] += block.size if block.is_engines else 0
        self._weights = self._kinds["weights"] - self._engine["weights"]

    def advice(self) -> Advice | None:
        """Return what would fit, or None if no batch was being run."""
        account, why = self._account, None
        if self._situation.is_training:
            forecast, least = self._without_pass()
        elif self._workload is not None:
            forecast, least = self._without_call(self._workload), 0
        else:
            return None
        try:
            if self._situation.phase != names.OPTIMIZER:
                forecast = self._at_least_as_seen(self._with_footprint(forecast))
        except UnforeseeableError as error:
            why = str(error)
        sizes = {"usable": account.usable or 0, "fragmented": account.fragmented or 0, "outside": account.outside or 0}
        return advise(forecast, account.batch, **sizes, least=least, why=why)

    def _without_pass(self) -> tuple[Forecast, float]:
        """Return the forecast of a step apart from its pass, and the bytes that it needs for certain."""
        census, situation, kinds = self._census, self._situation, self._kinds
        update = update_of(census, has_stepped=situation.has_stepped)
        of_batch = of_the_batch(census, self._workload) if self._workload else []
        kept = sum(block.size for block in census.blocks.values() if block.is_kept and block.kind != "other")
        other = max(kinds["other"] + kept - sum(block.size for block in of_batch if block.is_kept), 0)
        gradients = max(Gradients.of(census, self._workload).whole, kinds["gradients"])
        state = kinds["optimizer"] + update.new_state
        forecast = Forecast(self._weights, gradients, state, other, *self._of_engine(), update=update)
        least = forecast.resident - other + gradients + (update.temporaries if update.is_exact else -update.new_state)
        if situation.phase != names.OPTIMIZER:
            return (replace(forecast, update=None), 0) if situation.has_stepped else (forecast, least)
        forecast = replace(forecast, leftover=sum(block.size for block in of_batch))
        seen = self._account.allocated + situation.requested
        temporaries = update.temporaries + round(max(seen - forecast.need(), 0))
        forecast = replace(forecast, update=update._replace(temporaries=temporaries))
        return forecast, max(least, seen - forecast.leftover)

    def _without_call(self, workload: Workload) -> Forecast:
        """Return the forecast of a call without gradients, apart from what that call allocates."""
        kinds, engine = self._kinds, self._engine.total()
        before = min(self._situation.start - self._census.given_back, self._account.allocated)
        other = max(before - self._weights - kinds["optimizer"] - engine, 0)
        return Forecast(self._weights, 0, kinds["optimizer"], other, *self._of_engine())

    def _of_engine(self) -> tuple[int, int]:
        """Return all the bytes of a vLLM engine, and those of its KV cache."""
        return self._engine.total(), self._engine["kv_cache"]

    def _with_footprint(self, forecast: Forecast) -> Forecast:
        situation, workload, watched = self._situation, self._workload, self._situation.watched
        if workload is None or workload.batch is None:
            raise UnforeseeableError("we did not see the size of the batch")
        watched = watched if watched and watched.workload.model.module() is workload.model.module() else None
        casts = cast_bytes(all_weights(workload.model.module()), workload)
        if not situation.is_training:
            return replace(forecast, footprint=self._without_gradients(workload, watched), reserve=casts)
        engines = {package_of(type(module)) for module in self._census.modules} & {"deepspeed"}
        is_sharded = any(type(module).__name__ == "FullyShardedDataParallel" for module in self._census.modules)
        if (engines or is_sharded) and not situation.has_stepped:
            raise UnforeseeableError("sharding allocates buffers in a first step, and none had finished")
        gathered = 0 if watched and situation.has_stepped else _gathered_bytes(workload.model.module())
        is_uneven = (
            workload.model.convolves or bool(engines or is_sharded or gathered) or bool(watched and watched.overlaps)
        )
        reserve = casts + gathered + Gradients.of(self._census, workload).in_flight + (watched.excess if watched else 0)
        return replace(
            forecast,
            footprint=_scaled(watched, workload) if watched else self._of_first_pass(workload),
            reserve=reserve,
            overlaps=situation.overlaps or is_uneven,
            blocks=0 if workload.model.convolves else _blocks(workload.model.module()),
        )

    def _of_first_pass(self, workload: Workload) -> Footprint:
        situation, trail = self._situation, self._situation.trail
        if trail is None or trail.is_cut_short or trail.latest_layer is None or situation.phase != names.FORWARD:
            raise UnforeseeableError("we did not see the model's layers run, as when it is compiled")
        if trail.has_repeats and situation.running:
            raise UnforeseeableError("the model runs its layers more than once, and no pass had finished")
        if why := callers.further_work(situation.frames, {id(workload.model.module()), *situation.running}):
            raise UnforeseeableError(why)
        if len(trail.checkpoints) == 1 and situation.running and not self._kinds["logits"]:
            raise UnforeseeableError("no checkpointed layer had run to its end")
        allocated = self._account.allocated + self._census.given_back
        found = Footprint.found(self._census, workload, hidden_in_forward(self._census, situation.start, allocated)[1])
        found = replace(found, recomputed=max(trail.checkpoints.values(), default=0))
        ahead = Ahead(self._census, workload, trail, situation.running)
        return found.finished(ahead, max(self._census.vocabularies, default=0), situation.requested)

    def _without_gradients(self, workload: Workload, watched: WatchedPass | None) -> Footprint:
        """Return the footprint of an evaluation's or a rollout's call, in which each layer frees what the last made."""
        rows, (copies, length) = workload.shape[0], workload.generates or (1, workload.shape[1])
        trained = _scaled(watched, workload) if watched else None
        try:
            ahead = Ahead(self._census, workload, None, ())
            largest, has_head = ahead.largest, ahead.has_head
        except UnforeseeableError:
            if trained is None or trained.recomputed:
                raise
            largest, has_head = max(trained.largest_linear, trained.largest_quadratic), trained.logits > 0
        scored = rows if workload.generates else workload.tokens if has_head and not workload.has_fused_head else 0
        scores = 4 * copies * scored * max(self._census.vocabularies, default=0)
        cache = 0.0
        if workload.generates or self._kinds["kv_cache"] > self._engine["kv_cache"]:
            if not isinstance(cost := workload.model.cost(), Cost):
                raise UnforeseeableError("we do not know the size of this model's KV cache")
            cache = workload.value_bytes * copies * rows * length * cost.cached.total()
            # Each token copies a layer's keys and values, and widens them to all the heads.
            largest = max(
                copies * largest, workload.value_bytes * copies * rows * length * workload.option("hidden_size")
            )
        tiles = tile_bytes_of(workload)
        layers = _COPIES_OF_LARGEST * max(largest, 0 if scores else self._situation.requested)
        return Footprint(workload.tokens, cache + max(layers, _COPIES_OF_LOGITS * scores), tile_bytes=tiles)

    def _at_least_as_seen(self, forecast: Forecast) -> Forecast:
        """Return the forecast, raised if the pass has taken more already than was foreseen."""
        seen, footprint = self._account.allocated + self._situation.requested, forecast.footprint
        if footprint is None or (need := forecast.need()) >= seen:
            return forecast
        of_batch = footprint.saved + footprint.transient
        return replace(forecast, footprint=footprint.scaled(_WHEN_WRONG * (of_batch + seen - need) / max(of_batch, 1)))


def _scaled(watched: WatchedPass, workload: Workload) -> Footprint:
    """Return the footprint of a watched pass, had it been given this batch."""
    then, now = watched.workload.batch, workload.batch
    if then is None or now is None or then.is_tokens != now.is_tokens:
        raise UnforeseeableError("we did not see the size of an earlier batch")
    length = now.row_size / then.row_size
    footprint = watched.footprint.scaled(now.rows / then.rows, length)
    if length <= 1 or not now.is_tokens:
        return footprint
    if (scores := workload.scores()) is None:  # Any of the tensors inside a checkpoint may grow with the square.
        return replace(footprint, recomputed=footprint.recomputed * length)
    footprint = replace(footprint, largest_quadratic=max(footprint.largest_quadratic, scores.with_gradient))
    if footprint.recomputed:
        return replace(footprint, recomputed=footprint.recomputed + scores.saved)
    # The watched batch may have had no padding, and so no mask.
    return replace(footprint, quadratic=footprint.quadratic or scores.saved * workload.option("num_hidden_layers"))


def _blocks(model: Any) -> int:
    """Return the length of the model's longest list of layers that are alike and have layers of their own."""
    lists = (children(layer).values() for layer in all_layers(model))
    return max(max(Counter(id(type(one)) for one in layers if children(one)).values(), default=0) for layers in lists)


def _gathered_bytes(model: Any) -> int:
    """Return the most that FSDP2 holds of whole weights and gradients at one moment."""
    sizes: Counter[int] = Counter()
    waiting = [(model, 0)]
    for module, unit in waiting:
        unit = id(module) if library_attribute(module, "_get_fsdp_state") is not None else unit
        sizes[unit] += 4 * sum(map(size_of, own_weights(module).values()))
        waiting += [(child, unit) for child in children(module).values()]
    del sizes[0]
    return _COPIES_OF_THE_ROOT * sizes.pop(id(model), 0) + _COPIES_OF_A_UNIT * max(sizes.values(), default=0)
