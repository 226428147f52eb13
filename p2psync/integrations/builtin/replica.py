"""A live model at one of the node's versions."""

from collections.abc import Hashable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from p2psync.client.live.scatter import Binding, copy_of
from p2psync.client.live.tensors import held
from p2psync.client.local.session import Lease
from p2psync.codec.pool import available_threads
from p2psync.codec.table import read_side_files
from p2psync.errors import EngineError, MismatchError
from p2psync.integrations.builtin import loading
from p2psync.integrations.builtin.sampler import Sampler
from p2psync.integrations.pretrained import write_side_files
from p2psync.integrations.serving.engine import Site

_NOT_OF_THE_MODEL = ("trainer_state.json", "README.md")  # and different in each checkpoint


class Replica:
    def __init__(self, site: Site, device: torch.device) -> None:
        with TemporaryDirectory(prefix="p2psync-serve-") as temporary:
            with site.session.lease("apply") as lease:
                assert lease.weights is not None
                state, files = copy_of(lease, available_threads()), read_side_files(lease.weights)
                self.position, self._root, self._shape = lease.position, lease.root, _shape_of(lease)
                table, self._config = lease.weights.table, files.get("config.json")
            write_side_files(Path(temporary), files)
            try:
                self._build(Path(temporary), state, site.base, device)
            except EngineError as error:
                raise EngineError(f"the built-in server cannot run version {self.position.version}: {error}") from error
        try:
            self._binding: Binding | None = Binding(self._live, table, self.position.version, self._config)
        except MismatchError:
            self._binding = None

    @property
    def takes_changes(self) -> bool:
        return self._binding is not None

    def advance(self, site: Site) -> bool:
        """Write the changes up to the node's version. If that cannot be done, says so with the model untouched."""
        if self._binding is None:
            return False
        with site.session.lease("apply", self._root) as lease:
            assert lease.weights is not None
            if _shape_of(lease) != self._shape:
                return False
            try:
                if self._binding.table is not lease.weights.table:
                    self._binding = Binding(self._live, lease.weights.table, lease.position.version, self._config)
                self._binding.scatter(self._live, lease, available_threads())
            except MismatchError:  # tensors that were equal, and so were tied on loading, have come apart
                return False
        self.position, self._root = lease.position, lease.root
        return True

    def _build(self, folder: Path, state: loading.Tensors, base: str | None, device: torch.device) -> None:
        if is_adapter := (folder / "adapter_config.json").exists():
            model, base_folder = loading.load_adapted(folder, state, base)
            tokenizer = loading.load_tokenizer(folder, base_folder)
        else:
            model, tokenizer = loading.load_whole(folder, state), loading.load_tokenizer(folder)
        with loading.explained(f"it does not run on {device}"), torch.no_grad():
            model.to(device)  # not frozen: torch would pick other kernels, and give other bits than a plain load
            trial = torch.zeros(1, 2, dtype=torch.long, device=device)
            try:
                model(input_ids=trial)
            except RuntimeError:
                loading.cast_between_layers(model)
                model(input_ids=trial)
            self.sampler = Sampler(model, tokenizer)
        self._live = held(loading.adapter_tensors(model, set(state)) if is_adapter else model.state_dict())


def _shape_of(lease: Lease) -> Hashable:
    """All of a version but the values of its tensors."""
    assert lease.weights is not None
    table = lease.weights.table
    files = [(entry, lease.checksums[entry]) for name, entry in table.files.items() if name not in _NOT_OF_THE_MODEL]
    return tuple(table.tensors.values()), tuple(table.ties.items()), tuple(files)
