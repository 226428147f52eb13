"""AsyncGRPOTrainer's weight sync, over the swarm. Experimental: it has not been run in training, which needs CUDA."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from p2psync.client.base import check_count
from p2psync.client.live.wrappers import state_of, unwrapped
from p2psync.client.publisher import Publisher
from p2psync.errors import UsageError
from p2psync.integrations.pretrained import keeping_dtype, model_files, sending, tied_head, tokenizer_files
from p2psync.integrations.trl.callback import DType, set_dtype

Pairs = Iterator[tuple[str, torch.Tensor]]


class WeightTransfer:
    """For `AsyncGRPOTrainer(weight_transfer=...)`. Call `attach(trainer)` before `train`.

    Args:
        publisher: TRL calls this object on rank 0 only: make it there with `distributed=False`. Others pass None.
        nodes: How many engines must serve a version before TRL counts their rollouts as that version's.
        timeout: The longest wait for them.
        dtype: By default the publisher's, or bf16 if it has none. None sends the weights as they are.
    """

    def __init__(
        self, publisher: Publisher | None, nodes: int = 1, timeout: float | None = 600.0, *, dtype: DType = "auto"
    ) -> None:
        self._given, self._nodes, self._timeout = publisher, check_count("nodes", nodes), timeout
        self._trainer: Any = None
        self._unsent: dict[str, torch.Tensor] = {}
        self._buffers: list[str] = []
        self._files: dict[str, bytes] = {}
        if publisher is not None:
            if publisher.distributed:
                raise UsageError("TRL sends from rank 0 alone: make the Publisher only there, with distributed=False")
            set_dtype(publisher, dtype)

    def attach(self, trainer: Any) -> None:
        """Keeps the frozen parameters and buffers, which TRL never sends. Later they may be sharded."""
        if self._given is None:
            return
        model: Any = unwrapped(trainer.model)
        if is_peft := bool(getattr(model, "peft_config", None)):
            from p2psync.integrations.peft import base_of, obstacle_to_merging

            if obstacle := obstacle_to_merging(model):
                raise UsageError(f"TRL merges an adapter to send it, and this one cannot be merged, as {obstacle}")
            model = base_of(model)
        head = tied_head(model)
        self._unsent = {
            name: tensor.detach().cpu()
            for name, tensor in state_of(model).items()
            # Of a PEFT model, TRL sends every parameter.
            if name != head and not (isinstance(tensor, torch.nn.Parameter) and (is_peft or tensor.requires_grad))
        }
        if any(hasattr(tensor, "full_tensor") for tensor in self._unsent.values()):
            raise UsageError("the model is sharded already: call attach before train")
        self._buffers = [name for name, _ in model.named_buffers()]
        settings = {} if head else {"tie_word_embeddings": False}
        self._trainer, self._files = trainer, model_files(model, **settings) | tokenizer_files(trainer.processing_class)

    def init_weight_transfer(self) -> None:
        self._publisher()

    def pause(self) -> None:
        """Each engine pauses by itself, and only while it writes."""

    def send_weights(self, iterator: Pairs) -> None:
        try:
            publisher = self._publisher()
            with sending(publisher, self._files), keeping_dtype(publisher, self._buffers):
                publisher.publish(self._completed(iterator), self._trainer.state.global_step)
        finally:
            deque(iterator, maxlen=0)  # each item is a collective, in which the other ranks would wait for ever

    def resume(self) -> None:
        if self._nodes:
            self._publisher().wait(nodes=self._nodes, timeout=self._timeout, serving=True)

    def destroy(self) -> None:
        """The publisher stays open, for whoever made it to close."""

    def _publisher(self) -> Publisher:
        if self._given is None:
            raise UsageError("rank 0's WeightTransfer needs a publisher")
        if self._trainer is None:
            raise UsageError("call attach(trainer) on the WeightTransfer before train")
        return self._given

    def _completed(self, sent: Pairs) -> Pairs:
        rest = dict(self._unsent)
        for name, tensor in sent:
            rest.pop(name, None)
            yield name, tensor
        yield from rest.items()
