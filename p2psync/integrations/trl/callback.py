"""Publishing from a Trainer's loop."""

import inspect
import math
import statistics
from contextlib import suppress
from typing import Any, Literal

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from p2psync.client.publisher import Publisher, skipping_unchanged
from p2psync.errors import UsageError, WaitTimeoutError
from p2psync.integrations.transformers_checkpoint import with_side_files
from p2psync.integrations.trl.tokenizer_files import TokenizerFiles
from p2psync.tensors.capturing.model_checks import is_adapted
from p2psync.tensors.wrappers import has_peft_config

MOST_STEPS_IN_A_PATCH = 32  # with every="auto", so that nodes which are stuck do not starve the others

_SEAL_SECONDS = 60.0

DType = str | torch.dtype | None


def set_dtype(publisher: Publisher, dtype: DType) -> None:
    """Sets the publisher's dtype. "auto" keeps the one that it has, or else is bf16.

    Trainers keep fp32 weights even with `bf16=True`, and nearly all of those change in every step.
    """
    wanted = (publisher.dtype or "bfloat16") if dtype == "auto" else dtype
    if wanted != publisher.dtype:
        publisher.dtype = wanted


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the starting weights, those after every `every` steps, and the last, with config and tokenizer.

    Args:
        every: A number of steps, or "auto" to let steps add up into one patch while most nodes lack the last version.
        dtype: By default the publisher's, or bf16 if it has none. None sends the weights as they are.
        merge: For a PEFT model: True for merged weights, False for the adapter alone. By default merged if possible.
    """

    def __init__(
        self,
        publisher: Publisher,
        every: int | Literal["auto"] = 1,
        *,
        dtype: DType = "auto",
        merge: bool | None = None,
    ) -> None:
        if every != "auto" and (type(every) is not int or every < 1):
            raise UsageError(f"every must be a number of steps from 1 up, or 'auto', not {every!r}")
        set_dtype(publisher, dtype)
        self.publisher = publisher
        self._every = every
        self._merge = merge
        self._step: int | None = None  # of the last version
        self._tokenizer_files = TokenizerFiles()
        self._metrics_logger = _MetricsLogger()

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Lets the swarm's `rollout_func`, which TRL calls only later, look at the trainer's settings."""
        trainer = _calling(Trainer)
        if check := getattr(getattr(trainer, "rollout_func", None), "check_trainer", None):
            check(trainer)

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, processing_class: Any = None, **_: Any
    ) -> None:
        """Publishes the starting weights. A checkpoint to resume from has been loaded by now."""
        self._metrics_logger.move_to_front()
        self._publish(model, processing_class, state.global_step)

    def on_step_end(
        self, args: Any, state: Any, control: Any, model: Any = None, processing_class: Any = None, **_: Any
    ) -> None:
        step = state.global_step
        if self._every == "auto":
            is_due = step - (self._step or 0) >= MOST_STEPS_IN_A_PATCH or not self._is_swarm_behind()
        else:
            is_due = step % self._every == 0
        if is_due:
            with suppress(WaitTimeoutError):  # `publish` would wait for the last seal anyway, and it has the size
                self.publisher.wait(nodes=0, timeout=_SEAL_SECONDS)
        # Before publishing: just after it, every node is a version behind.
        self._metrics_logger.metrics = _metrics(self.publisher.status(), self.publisher.version)
        if is_due:
            self._publish(model, processing_class, step)

    def on_train_end(
        self, args: Any, state: Any, control: Any, model: Any = None, processing_class: Any = None, **_: Any
    ) -> None:
        has_loaded_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
        if has_loaded_best or state.global_step != self._step:
            self._publish(model, processing_class, state.global_step)

    def catch_up(self, model: Any, tokenizer: Any, step: int, *, always: bool = False) -> None:
        """Make the publisher's last version exactly this model. `rollout_func` calls it on every rank.

        A step that has been published gets another version only if some bit differs, or with `always`. It must be
        compared: the swarm may have been rolled back, and weights can be loaded or written without a step.
        """
        if step == self._step and not always:
            with skipping_unchanged(self.publisher):
                self._publish(model, tokenizer, step)
        else:
            self._publish(model, tokenizer, step)

    def _publish(self, model: Any, tokenizer: Any, step: int) -> None:
        has_adapter = is_adapted(model) or has_peft_config(model)
        with with_side_files(self.publisher, self._tokenizer_files.of(tokenizer)):
            if has_adapter or self._merge is not None:
                from p2psync.integrations import peft

                peft.publish(self.publisher, model, step, merge=self._merge)
            else:
                self.publisher.publish(model, step)
        self._step = step

    def _is_swarm_behind(self) -> bool:
        """Whether most nodes lack the last version. It asks `wait`, since ranks that disagreed would hang."""
        try:
            if nodes := self.publisher.wait(0, nodes=0, timeout=0):
                self.publisher.wait(nodes=math.ceil(nodes / 2), timeout=0)
        except WaitTimeoutError:
            return True
        return False


def _calling(kind: type) -> Any:
    """Looks up the stack for an object of this kind. A callback is given neither its trainer nor its fellows."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _metrics(status: dict[str, Any], version: int) -> dict[str, float]:
    patch = status["patch"]
    nodes = [node for node in status["nodes"] if not node["relay"]]
    metrics: dict[str, float] = {"nodes": len(nodes)}
    if patch is not None:
        metrics |= {"version": patch["version"], "patch_bytes": patch["patch_bytes"], "changed": patch["changed"]}
    if lags := [max(version - _version_in_use(node), 0) for node in nodes]:
        metrics |= {"lag_mean": statistics.fmean(lags), "lag_max": max(lags)}
    return {f"p2psync/{name}": value for name, value in metrics.items()}


def _version_in_use(node: dict[str, Any]) -> int:
    """Returns the version that a node's engine serves, or the one that the node holds if it has no engine."""
    has_engine = node["serving"] or node["slots"] or (node["reason"] or "").startswith("engine_")
    return int(node["serving" if has_engine else "version"])


class _MetricsLogger(TrainerCallback):  # type: ignore[misc]
    """Adds the latest metrics to the trainer's next log. It calls nothing, since a log may come on one rank only."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    def move_to_front(self) -> None:
        """Makes this the trainer's first callback, or reporters such as TensorBoard would miss what it adds."""
        if handler := _calling(CallbackHandler):
            # A new list, as the old one is being walked.
            handler.callbacks = [self, *(other for other in handler.callbacks if other is not self)]

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        metrics = self.metrics
        self.metrics = {}
        logs.update(metrics)
        if state.log_history:  # the trainer has put a copy of `logs` there already
            state.log_history[-1].update(metrics)
