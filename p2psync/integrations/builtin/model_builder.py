"""Loading a version in full, and deciding whether later ones may be written into it."""

import gc
from collections.abc import Hashable
from contextlib import ExitStack, closing

import torch

from p2psync.integrations.builtin.live_model import LiveModel, VersionCopy
from p2psync.integrations.serving.engine import ServeContext
from p2psync.integrations.serving.engine_folder import engine_folder
from p2psync.integrations.serving.proof import NoProofError, Proof, ProofError
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG


class ModelBuilder:
    """Loads each `LiveModel` of one `SharedModel`, and proves its update path before it answers anyone.

    It keeps the verdict on the latest architecture, so that loading each version in full costs no proof each time.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_in_place: dict[Hashable, bool] = {}
        self._said: set[str] = set()

    def build(self, context: ServeContext) -> LiveModel:
        while True:
            model = self._load_and_prove(context)
            if model is not None and not _is_key_replaced(model, context):
                break
            del model
            gc.collect()  # two models may not fit
        return model

    def _load_and_prove(self, context: ServeContext) -> LiveModel | None:
        """Loads the node's version, and runs the proof if its architecture is new.

        Returns None if the proof failed, and so left unknown weights in the model. The next call then runs no proof.
        """
        with ExitStack() as proving:
            proof = None
            with context.session.lease("apply") as lease:
                copy = VersionCopy.of(context.session, lease)
                architecture = _architecture_of(copy)
                if architecture not in self._is_in_place:
                    proof = proving.enter_context(closing(Proof(lease, engine_folder(context.session.home))))
            model = LiveModel(copy, context.base, self._device)
            del copy  # on a GPU, the model no longer uses that memory
            if not self._is_in_place.get(architecture, True):
                return model
            try:
                is_in_place = model.bind(proof)
            except NoProofError as error:
                self._say_once(
                    context, f"Updates in place cannot be proved, so the next version is loaded in full: {error}"
                )
                return model
            except ProofError as error:
                self._say_once(
                    context, f"Updates in place give wrong results, so each version is loaded in full: {error}"
                )
                self._is_in_place = {architecture: False}
                return None
        if not is_in_place:
            self._say_once(
                context, "Transformers alters this model's tensors on loading, so each version is loaded in full"
            )
        self._is_in_place = {architecture: is_in_place}
        return model

    def _say_once(self, context: ServeContext, line: str) -> None:
        if line not in self._said:
            context.say(line)
        self._said.add(line)


def _is_key_replaced(model: LiveModel, context: ServeContext) -> bool:
    """Whether the key that signed the model's version has been replaced, as after a theft.

    A load is long, and the requests that have waited for it are answered next.
    """
    status = context.session.status()
    return status.is_revoked or (status.position or model.position).generation != model.position.generation


def _architecture_of(copy: VersionCopy) -> Hashable:
    """All that decides how the model holds its weights."""
    configs = copy.files.get(CONFIG), copy.files.get(ADAPTER_CONFIG)
    return tuple(copy.table.tensors.values()), tuple(copy.table.ties.items()), configs
