"""AsyncGRPOTrainer's weight sync, over the swarm."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from transformers.trainer_utils import align_special_tokens

from p2psync.checkpoint.tensor_names import without_markers
from p2psync.client.arguments import check_count
from p2psync.client.publisher import Publisher, skipping_unchanged
from p2psync.errors import UsageError
from p2psync.integrations.transformers_checkpoint import tied_head, with_side_files
from p2psync.integrations.trl.callback import DType, set_dtype
from p2psync.integrations.trl.tokenizer_files import TokenizerFiles
from p2psync.tensors.capturing.live_plan import ModelPairs
from p2psync.tensors.huggingface.config_files import config_files
from p2psync.tensors.huggingface.conversions import saving_as_in_memory
from p2psync.tensors.partitioned import check_whole_model
from p2psync.tensors.sharding.dtensors import is_dtensor
from p2psync.tensors.wrappers import has_peft_config, state_of, unwrapped

Pairs = Iterator[tuple[str, torch.Tensor]]


class WeightTransfer:
    """Takes the place of `AsyncGRPOTrainer`'s own weight sync. Call `attach(trainer)` before `train`.

    Args:
        publisher: TRL calls this object on rank 0 only: make it there with `distributed=False`. Others pass None.
        nodes: How many engines must serve a version before training goes on. Behind the gateway, 0 will do.
        timeout: The longest wait for them.
        dtype: By default the publisher's, or bf16 if it has none. None sends the weights as they are.
    """

    def __init__(
        self, publisher: Publisher | None, nodes: int = 1, timeout: float | None = 600.0, *, dtype: DType = "auto"
    ) -> None:
        self._given_publisher = publisher
        self._nodes = check_count("nodes", nodes)
        self._timeout = timeout
        self._trainer: Any = None
        self._model: Any = None  # without its wrappers, PEFT's among them
        self._is_peft = False
        self._is_tied = False
        self._has_synced = False
        self._names: set[str] = set()  # of the tensors that a version may need
        self._frozen_copies: dict[str, torch.Tensor] = {}
        self._tokenizer_files = TokenizerFiles()
        if publisher is not None:
            if publisher.distributed:
                raise UsageError("TRL sends from rank 0 alone: make the Publisher only there, with distributed=False")
            set_dtype(publisher, dtype)

    def attach(self, trainer: Any) -> None:
        """For every rank to call. Keeps the frozen parameters, which TRL never sends: later they may be sharded."""
        _check_sharding(trainer)
        if getattr(trainer, "_lora_sync", False):
            raise UsageError("TRL would send the adapter to vLLM by itself: start the server without --enable-lora")
        if self._given_publisher is None:
            return
        model: Any = unwrapped(trainer.model)
        self._is_peft = has_peft_config(model)
        if self._is_peft:
            from p2psync.integrations.peft.merging import obstacle_to_merging
            from p2psync.integrations.peft.models import base_of

            if obstacle := obstacle_to_merging(model):
                raise UsageError(f"TRL merges an adapter to send it, and this one cannot be merged, as {obstacle}")
            model = base_of(model)
        self._model = model
        head = tied_head(model)
        self._is_tied = head is not None
        self._names = {name for name in state_of(model) if name != head}
        unsent = self._unsent()
        if any(map(is_dtensor, unsent.values())):
            raise UsageError("the model is sharded already: call attach before train")
        self._frozen_copies = {name: tensor.detach().cpu() for name, tensor in unsent.items()}
        self._trainer = trainer
        trainer.weight_transfer = self  # from TRL 1.20 on, the constructor has no argument for it
        if not self._given_publisher.version:
            self._publish_the_start()

    def init_weight_transfer(self) -> None:
        self._publisher()

    def pause(self) -> None:
        """Each engine pauses by itself, and only while it writes."""

    def send_weights(self, iterator: Pairs) -> None:
        try:
            publisher = self._publisher()
            check_whole_model(self._trainer.model)
            # The first sync usually has what `attach` has published.
            with self._with_side_files(), nullcontext() if self._has_synced else skipping_unchanged(publisher):
                publisher.publish(ModelPairs(self._model, self._with_unsent(iterator)), self._trainer.state.global_step)
            self._has_synced = True
        finally:
            deque(iterator, maxlen=0)  # each item is a collective, in which the other ranks would wait for ever

    def resume(self) -> None:
        if self._nodes:
            self._publisher().wait(nodes=self._nodes, timeout=self._timeout, serving=True)

    def destroy(self) -> None:
        """The publisher stays open, for whoever made it to close."""

    def _publisher(self) -> Publisher:
        if self._given_publisher is None:
            raise UsageError("rank 0's WeightTransfer needs a publisher")
        if self._trainer is None:
            raise UsageError("call attach(trainer) on the WeightTransfer before train")
        return self._given_publisher

    def _with_side_files(self) -> AbstractContextManager[None]:
        files = config_files(self._model) | self._tokenizer_files.of(self._trainer.processing_class)
        return with_side_files(self._publisher(), files, has_own_head=not self._is_tied)

    def _publish_the_start(self) -> None:
        """TRL asks its server about the model before the first sync, and no engine starts before a version."""
        step = self._trainer.state.global_step
        # `train` is about to do this, and a config that changed only then would restart every engine.
        align_special_tokens(self._trainer.model, self._trainer.processing_class)
        with self._with_side_files():
            if self._is_peft:
                from p2psync.integrations import peft

                peft.publish(self._publisher(), self._trainer.model, step, merge=True)
            else:
                tensors = ((name, tensor) for name, tensor in state_of(self._model).items() if name in self._names)
                self._publisher().publish(ModelPairs(self._model, tensors), step)

    def _unsent(self) -> dict[str, torch.Tensor]:
        """The buffers and frozen parameters. Of a PEFT model, TRL sends every parameter."""
        # Not from `state_dict`, at which FSDP2 would reshard on this rank alone.
        parameters = [] if self._is_peft else self._model.named_parameters(remove_duplicate=False)
        frozen = [(name, parameter) for name, parameter in parameters if not parameter.requires_grad]
        buffers = self._model.named_buffers(remove_duplicate=False)
        named = {without_markers(name): tensor for name, tensor in [*frozen, *buffers]}
        return {name: tensor for name, tensor in named.items() if name in self._names}

    def _next_as_in_memory(self, sent: Pairs) -> tuple[str, torch.Tensor] | None:
        """From 1.20 on TRL converts each tensor alone, which is wrong for those that a checkpoint joins."""
        with saving_as_in_memory(self._model):
            return next(sent, None)

    def _with_unsent(self, sent: Pairs) -> Pairs:
        """Yields what TRL sends, and then the other tensors as they are now.

        This rank cannot gather a sharded tensor alone, so for those it yields the copy from `attach`.
        """
        rest = self._unsent()
        for name, tensor in iter(partial(self._next_as_in_memory, sent), None):
            rest.pop(name, None)
            yield name, tensor
        for name, tensor in rest.items():
            if not is_dtensor(tensor):
                yield name, tensor
            elif name in self._frozen_copies:
                yield name, self._frozen_copies[name]
            else:
                raise UsageError(f"{name!r} is sharded, and TRL does not send it: freeze it before calling attach")


def _check_sharding(trainer: Any) -> None:
    """Refuses ZeRO-3 and FSDP1 early. They cut the model up in `train`, where an error would reach rank 0 alone."""
    check_whole_model(trainer.model)
    state = trainer.accelerator.state
    if getattr(getattr(state, "deepspeed_plugin", None), "zero_stage", None) == 3:
        raise UsageError("DeepSpeed ZeRO-3 leaves a model's parameters empty between steps: use ZeRO-2 or FSDP2")
    if getattr(getattr(state, "fsdp_plugin", None), "fsdp_version", None) == 1:
        raise UsageError("FSDP1 keeps a model's parameters as flat shards: use FSDP2, with fsdp_version=2")
