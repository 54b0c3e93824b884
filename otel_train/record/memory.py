"""What a step records of memory: its readings, the account of a device, and what grows. The last two are JSON text."""

from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct

from otel_train import names
from otel_train.record import tables
from otel_train.record.spans import SpanData

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Kind = Literal["weights", "gradients", "optimizer", "activations", "logits", "kv_cache", "temporary", "other"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# What set the failed step apart from those before it.
Difference = Literal["first_step", "first_update", "second_step", "larger_batch", "evaluation", "rollout", "growth"]
Change = Literal[
    "stop_keeping",
    "expandable_segments",
    "other_processes",
    "vllm_share",
    "vllm_sleep",
    "fused_loss",
    "checkpointing",
    "fused_optimizer",
    "smaller_optimizer",
    "smaller_weights",
]


class Batch(Struct, frozen=True, omit_defaults=True):
    """The size of what one call of a model is given."""

    rows: Count
    row_size: Count  # The elements in one row.
    is_tokens: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.row_size


class Tensors(Struct, omit_defaults=True):
    """Tensors or NumPy arrays that are alike, and that the program keeps."""

    kind: Kind
    dtype: str
    shape: tuple[Count | None, ...]  # A dimension is None where they differ.
    count: Count
    bytes: Count
    holder: str | None = None  # The attribute or the variable that keeps them, in words.


class Remedy(Struct, omit_defaults=True):
    """A change other than the batch's size, with the bytes by which it would lower the need."""

    change: Change
    saves: Count
    is_enough: bool = False


class Advice(Struct, omit_defaults=True):
    """What would fit, after an error."""

    needed: Count | None = None  # By the whole step or call that failed. It errs on the high side.
    needed_by_one: Count | None = None  # The same, for a batch of one.
    least: Count | None = None  # What is needed whatever the batch. It is given only if that is more than there is.
    batch: Count | None = None
    batch_with_accumulation: Count | None = None  # Given only where that is smaller.
    length: Count | None = None  # In tokens, with as many rows as now.
    why_unknown: str | None = None
    remedies: tuple[Remedy, ...] = ()


class Account(Struct, omit_defaults=True):
    """All the bytes that torch had allocated, at an out-of-memory error or at the peak of a step."""

    at: Literal["error", "peak"]
    by_kind: dict[Kind, Count]
    phase: str | None = None
    is_host: bool = False  # The host has no allocator to ask, so its account has only the tensors that were found.
    limit: Count | None = None
    usable: Count | None = None  # The part of the limit that torch can have.
    fragmented: Count | None = None
    outside: Count | None = None  # Other processes, and this one's context and libraries.
    batch: Batch | None = None
    rows_per_sample: Annotated[int, Meta(ge=1)] = 1  # As DPO has two. An advised batch is in samples.
    # At an error:
    requested: Count | None = None
    usual_batch: Batch | None = None
    difference: Difference | None = None
    kept: Tensors | None = None
    advice: Advice | None = None
    # At a peak:
    in_pass: Count | None = None  # The most that the forward and backward passes reached.
    of_batch: Count | None = None  # The part of that which grows with the batch.
    compares_rows: bool = False  # Whether it scores each row against each other, and so grows faster than its batch.
    recomputed: Count | None = None  # The activations that checkpointing makes anew, over a whole backward pass.

    @property
    def allocated(self) -> int:
        return sum(self.by_kind.values())


class Growth(Struct, omit_defaults=True):
    """What has been added to the device's memory or the host's, from one census to the next."""

    is_host: bool
    steps: Count
    bytes: Count  # By the readings, whether or not tensors explain them.
    tensors: tuple[Tensors, ...] = ()


class Memory(NamedTuple):
    """The bytes in use as a step ends. The host's are not read at every step, and few steps have the last two."""

    peak: float | None
    device: float | None
    device_limit: float | None
    host: float | None
    workers: float | None
    retries: float | None  # How often the allocator has had to empty its cache, since the process began.
    errors: float | None  # How many of those times it ran out all the same.
    account: Account | None
    growth: Growth | None

    @classmethod
    def of(cls, rank: SpanData) -> "Memory":
        attributes = rank.attributes
        # An allocator that reports what it reserves has a peak too, so where that is absent, it was known to be wrong.
        peak = rank.number(names.MEMORY_PEAK)
        if peak is None and names.MEMORY_RESERVED not in attributes:
            peak = rank.number(names.MEMORY_ALLOCATED)
        device, limit, host, workers, retries, errors = map(rank.number, _READINGS)
        account = tables.decode(attributes, names.MEMORY_ACCOUNT, Account)
        growth = tables.decode(attributes, names.MEMORY_GROWTH, Growth)
        return cls(peak, device, limit, host, workers, retries, errors, account, growth)


_READINGS = (
    names.MEMORY_ALLOCATED,
    names.MEMORY_LIMIT,
    names.HOST_MEMORY,
    names.WORKER_MEMORY,
    names.ALLOCATION_RETRIES,
    names.ALLOCATION_ERRORS,
)
