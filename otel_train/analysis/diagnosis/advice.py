"""What to do about a finding: by the call that its time goes to, and by the switches of the trainer in use."""

import re
from collections.abc import Callable
from typing import NamedTuple

from otel_train import names
from otel_train.analysis.model.causes import Cause
from otel_train.analysis.model.run import RecordedRun

CHEAPER = "Make it cheaper, keep its result if that does not change, or run it only every so many steps."
USE_WORKERS = "It runs on the training thread, so num_workers would hide it."

# For a device that waits for the host, whether our own marks or a profile has shown that.
SMALL_KERNELS = "Its kernels are so small that it finishes each before the host has launched the next."
LAUNCH_LESS = "Launch fewer and larger ones: use torch.compile, CUDA graphs or a larger batch."
LAUNCH_LESS_COMPILED = 'Launch fewer and larger ones: compile with mode="reduce-overhead", or use a larger batch.'
READ_ON_DEVICE = "Keep the decision on the device, as torch.where and clamp do, or read once a step."

# A trainer is known by a setting that only it records.
_HF, _LIGHTNING, _PLAIN = "per_device_train_batch_size", "log_every_n_steps", ""


class _Switch(NamedTuple):
    """A sentence of advice for some trainers. With a `setting`, it is given only if the recorded value `applies`."""

    topic: str
    trainers: tuple[str, ...]
    words: str
    setting: str = ""
    applies: Callable[[object], bool] = lambda value: value in (0, False)


_SWITCHES = (
    _Switch(names.DATA, (_HF,), "Workers would hide it: raise dataloader_num_workers.", "dataloader_num_workers"),
    _Switch("no_workers", (_HF,), "Workers would hide it: raise dataloader_num_workers.", "dataloader_num_workers"),
    _Switch("no_workers", (_LIGHTNING, _PLAIN), USE_WORKERS),
    _Switch(names.LOG, (_HF,), "Raise logging_steps."),
    _Switch(names.LOG, (_LIGHTNING,), "Raise log_every_n_steps."),
    _Switch(names.EVAL, (_HF,), "Raise eval_steps.", "eval_steps", bool),
    _Switch(
        names.EVAL, (_LIGHTNING,), "Raise val_check_interval or check_val_every_n_epoch, or set limit_val_batches."
    ),
    _Switch(names.CHECKPOINT, (_HF,), 'With save_strategy="steps", raise save_steps.'),
    _Switch(names.CHECKPOINT, (_LIGHTNING,), "Raise ModelCheckpoint's every_n_train_steps or every_n_epochs."),
    _Switch(names.WAIT, (_HF,), "Raise gradient_accumulation_steps."),
    _Switch(names.WAIT, (_LIGHTNING,), "Raise accumulate_grad_batches."),
    _Switch("grouping", (_HF,), "The switch is group_by_length=True.", "group_by_length"),
    _Switch(
        "grouping", (_HF,), 'The switch is train_sampling_strategy="group_by_length".', "train_sampling_strategy", bool
    ),
    _Switch("packing", (_HF,), "Or set packing=True.", "packing"),
    _Switch("packing", (_LIGHTNING, _PLAIN), "Or pack several into each sequence."),
    _Switch("padding", (_HF,), "Lower pad_to_multiple_of.", "pad_to_multiple_of", bool),
    _Switch("long_tail", (_HF,), "The limit is max_completion_length.", "max_completion_length", bool),
    _Switch("long_tail", (_HF,), "use_vllm=True batches continuously.", "use_vllm"),
    _Switch(names.WORKERS_START, (_HF,), "Set dataloader_persistent_workers=True.", "dataloader_persistent_workers"),
    _Switch(names.WORKERS_START, (_LIGHTNING, _PLAIN), "Give it persistent_workers=True."),
    _Switch(names.DETECT_ANOMALY, (_LIGHTNING,), "The Trainer's detect_anomaly=True turns it on too."),
    _Switch("float32", (_HF,), "Set bf16=True.", "bf16"),
    _Switch("float32", (_LIGHTNING,), 'Set precision="bf16-mixed".'),
    _Switch("buffers", (_HF,), "Set ddp_broadcast_buffers=False."),
    _Switch("buffers", (_LIGHTNING,), "Use DDPStrategy(broadcast_buffers=False)."),
    _Switch("buffers", (_PLAIN,), "Give DistributedDataParallel broadcast_buffers=False."),
    _Switch("progress", (_HF,), "disable_tqdm=True turns the trainer's own off."),
    _Switch("progress", (_LIGHTNING,), "enable_progress_bar=False turns the trainer's own off."),
    _Switch("empty_cache", (_HF,), "Unset torch_empty_cache_steps.", "torch_empty_cache_steps", bool),
)

# Each pattern is for the call that the time goes to, with advice, and the topic of any switch.
_BY_CALL = (
    (re.escape(names.TENSOR_LOOP), "If the operations are many, do them as one on the whole batch.", ""),
    (re.escape(names.SHORT_PYTHON), f"Look at the Python that runs just before that line. {CHEAPER}", ""),
    (r"(time|asyncio)\.sleep", "It waits there, as for a service or a retry. Wait less, or for several at once.", ""),
    (
        r"(requests|urllib3?|http|httpx|aiohttp|socket|ssl|openai)\..*",
        "It waits for the network. Send requests in a batch or at the same time, and reuse the connection.",
        "",
    ),
    (r"(subprocess|multiprocessing)\..*|(os|posix)\.system", "Keep one process alive, and start no new ones.", ""),
    (r"copy\.deepcopy", "Make the copy once, and update it in place.", ""),
    (r"gc\.collect", "Take the call out, or make it only now and then.", ""),
    (r".*\.empty_cache", "Take the call out: torch then has to ask the driver for that memory again.", "empty_cache"),
    (r".*\.(item|tolist|cpu|numpy)", "Keep the values in tensors, and read them together, every so many steps.", ""),
    (r"torch\.(as_)?tensor", "Build the tensor once, or from one NumPy array instead of Python lists.", ""),
    (r".*\.(from_pretrained|loads?|read_\w+|open|compile)", "Load it once and keep it, if it does not change.", ""),
    (r".*\.(save\w*|dumps?|to_csv|write|flush|fsync)", "Write less often, or write only what is new.", ""),
)
# These are for a library's frame anywhere under the user's, written as "<file> <function>".
_BY_FRAME = (
    (
        r"/parallel/distributed\.py .*_sync_(module_)?buffers$",
        "DDP sends every buffer before each forward pass, which only buffers that change need.",
        "buffers",
    ),
    (
        r"\b(tqdm/|rich/(progress|live)|callbacks/progress/)",
        "Draw the progress bar less often, or not at all.",
        "progress",
    ),
    (
        r"\bdatasets/formatting/.* .*_recursive_tensorize$",
        "`datasets` rebuilds nested lists piece by piece. Declare such a column as an Array2D to Array5D feature.",
        "",
    ),
)


def settings_of(run: RecordedRun) -> dict[str, object]:
    """Return the trainer's recorded settings, by their own names."""
    return {key.removeprefix(names.CONFIG_PREFIX): value for key, value in run.measured.facts.about.items()}


def with_switches(run: RecordedRun, topic: str, advice: str = "") -> str:
    """Return the advice, followed by each switch on this topic that the trainer in use has, and that is not yet set."""
    settings = settings_of(run)
    trainer = next((key for key in (_HF, _LIGHTNING) if key in settings), _PLAIN)
    fitting = [switch for switch in _SWITCHES if switch.topic == topic and trainer in switch.trainers]
    words = [switch.words for switch in fitting if not switch.setting or switch.applies(settings.get(switch.setting))]
    return " ".join([advice, *words]).strip()


def for_cause(run: RecordedRun, cause: Cause | None, otherwise: str = "") -> str:
    """Return advice that fits the library frames or the call under a cause, or else the advice that is given."""
    if cause is None:
        return otherwise
    for pattern, advice, topic in _BY_FRAME:
        held = (
            seconds
            for stack, seconds in cause.stacks.items()
            if any(re.search(pattern, f"{frame.file} {frame.function}") for frame in (*stack.frames, *stack.below))
        )
        if sum(held) > cause.seconds / 2:
            return with_switches(run, topic, advice)
    if cause.call == "gc.collect" and "-packages/" in cause.code.file:
        return "A library makes that call. Have it run less often, or shorten it with gc.freeze() once all is loaded."
    fitting = (with_switches(run, topic, advice) for call, advice, topic in _BY_CALL if re.fullmatch(call, cause.call))
    return next(fitting, otherwise)
