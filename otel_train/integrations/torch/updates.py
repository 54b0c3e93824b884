"""Finds the updates that no call of `optimizer.step()` announces: those inside backward, and those written by hand."""

from collections.abc import Sequence
from typing import Any

from otel_train.integrations.torch import training
from otel_train.integrations.torch.by_hand import Witness
from otel_train.tracing.recorder import Recorder


def note_update(recorder: Recorder) -> None:
    """Let whatever follows the training look at it, now that the weights have been updated."""
    state, memory = training.current, recorder.session.memory
    state.settings.optimizer_stepped(recorder)
    if recorder.timing.device.allocator is not None:
        state.memory.update_ended(recorder)
    if memory.on_device.is_census_due or memory.on_host.is_census_due:
        state.leaks.update_ended(recorder)


def before_pass_by_hand(recorder: Recorder, outputs: Sequence[Any]) -> Witness | None:
    """Make sure that the right step is open, and return the weight that will show the next update.

    Until its first backward pass, nothing says that the process trains. So the first step begins here.
    """
    state, steps = training.current, recorder.steps
    if steps.trace is not None and not recorder.on_training_thread():
        return None
    recorder.detector.look_for_update()
    if state.witness is None or state.witness.is_gone:
        state.witness = Witness.behind(outputs)
    if state.witness is not None and (steps.trace is None or steps.is_complete):
        steps.begin()
    return state.witness


def after_pass_by_hand(recorder: Recorder, witness: Witness) -> None:
    def has_updated() -> bool:
        if has_changed := witness.has_changed():
            note_update(recorder)
        return has_changed

    witness.backward_ended(is_capturing=recorder.timing.device.capturing())
    recorder.detector.expect_update_by_hand(has_updated)
    if not recorder.steps.updates:  # It may only have wanted gradients, and be idle from now on.
        recorder.session.background.expect_no_progress()


def after_pass_that_updates(recorder: Recorder) -> None:
    """Count the optimizers that have stepped inside the backward pass as one, which has stepped at its end."""
    detector = recorder.detector
    detector.has_stepped_in_backward = False
    if not recorder.steps.trainers and (optimizer := detector.in_backward()) is not None:
        detector.stepping(optimizer)
        detector.stepped(optimizer)
    note_update(recorder)
