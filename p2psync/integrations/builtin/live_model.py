"""A Transformers model that holds one of the node's versions, and writing later versions into it."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from p2psync.checkpoint.side_files import write_side_files
from p2psync.client.local.session import Session
from p2psync.codec.pool import available_threads
from p2psync.codec.table import Table, read_side_files
from p2psync.errors import MismatchError
from p2psync.integrations.builtin import loading
from p2psync.integrations.builtin.sampler import Sampler
from p2psync.integrations.generation.tokenizer import load_tokenizer
from p2psync.integrations.serving.proof import Proof, ProofError, probe_tokens
from p2psync.integrations.serving.startup_files import StartupFiles
from p2psync.ipc.lease import Lease
from p2psync.protocol.records import Position
from p2psync.tensors.described import DescribedTensors
from p2psync.tensors.huggingface.config_json import ADAPTER_CONFIG, CONFIG
from p2psync.tensors.quantising.dequantising import quantised_layers
from p2psync.tensors.views import held
from p2psync.tensors.writing.model_writer import ModelWriter, copy_version


@dataclass(frozen=True)
class VersionCopy:
    """A checked copy of one version in CPU tensors, which outlasts its lease. A `LiveModel` takes over their memory."""

    position: Position
    root: bytes
    table: Table
    state: loading.Tensors
    files: dict[str, bytes]
    startup_files: StartupFiles
    structure: Hashable

    @classmethod
    def of(cls, session: Session, lease: Lease) -> "VersionCopy":
        assert lease.weights is not None
        table = lease.weights.table
        state = copy_version(lease, available_threads())  # which checks each tensor
        session.check_copy(lease, table.files.values())
        files = read_side_files(lease.weights)
        return cls(lease.position, lease.root, table, state, files, StartupFiles(lease), _structure_of(lease))


class LiveModel:
    """A model of Transformers and its sampler. `ModelBuilder` makes it, and `SharedModel` lends it to one thread.

    Later versions are written into it only after `bind`. Until then, `advance` turns them down.
    """

    def __init__(self, copy: VersionCopy, base: str | None, device: torch.device) -> None:
        self.position = copy.position
        self._root = copy.root
        self._structure = copy.structure
        self._startup_files = copy.startup_files
        self._table = copy.table
        self._configs = {name: copy.files[name] for name in (CONFIG, ADAPTER_CONFIG) if name in copy.files}
        self._layers = quantised_layers(copy.table, copy.files.get(CONFIG))
        self._writer: ModelWriter | None = None
        with TemporaryDirectory(prefix="p2psync-serve-") as temporary:
            write_side_files(Path(temporary), copy.files)
            self._build(Path(temporary), copy.state, base, device)

    def bind(self, proof: Proof | None) -> bool:
        """Lets later versions be written in place, after running `proof` on that path if one is given.

        False if the model's tensors are not the version's. After a `ProofError` it takes no versions either.
        """
        try:
            writer = self._writer_for(self._table, self.position)
        except MismatchError:
            return False
        if proof is not None:
            try:
                proof.run(lambda lease: writer.write(self._live, lease, available_threads()), self._probe)
            except MismatchError as error:
                raise ProofError(str(error)) from error
        self._writer = writer
        return True

    def advance(self, session: Session) -> bool:
        """Writes the changes up to the node's version. Returns False, with the model untouched, if it cannot."""
        if self._writer is None:
            return False
        with session.lease("apply", self._root) as lease:
            assert lease.weights is not None
            if _structure_of(lease) != self._structure or self._startup_files.find_change(lease):
                return False
            try:
                if self._writer.table is not lease.weights.table:
                    self._writer = self._writer_for(lease.weights.table, lease.position)
                self._writer.write(self._live, lease, available_threads())
            except MismatchError:  # tensors that were equal, and so were tied on loading, have come apart
                return False
        self.position = lease.position
        self._root = lease.root
        return True

    @cached_property
    def _live(self) -> DescribedTensors:
        """Described once, since nothing else has this model, and so nothing moves its tensors."""
        return DescribedTensors.of(self._tensors)

    def _probe(self) -> list[float]:
        return self.sampler.logprobs_of(probe_tokens(self.sampler.vocabulary, self.sampler.context))

    def _writer_for(self, table: Table, position: Position) -> ModelWriter:
        return ModelWriter(self._live, table, position.version, self._configs, model=self.sampler.model)

    def _build(self, folder: Path, state: loading.Tensors, base: str | None, device: torch.device) -> None:
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        if is_adapter:
            model, base_folder = loading.load_adapted(folder, state, base)
            tokenizer = load_tokenizer(folder, base_folder)
        else:
            model = loading.load_whole(folder, state, self._layers.values())
            tokenizer = load_tokenizer(folder)
        with loading.explained(f"the model does not run on {device}"), torch.no_grad():
            model.to(device)  # not frozen: torch would pick other kernels, and give other bits than a plain load
            trial = torch.zeros(1, 2, dtype=torch.long, device=device)
            try:
                model(input_ids=trial)
            except RuntimeError:
                loading.cast_between_layers(model)
                model(input_ids=trial)
            self.sampler = Sampler(model, tokenizer)
        self._tensors = held(model.state_dict())


def _structure_of(lease: Lease) -> Hashable:
    """What a model is built from, but for the values of its tensors and the contents of its `StartupFiles`."""
    assert lease.weights is not None
    table = lease.weights.table
    adapter_config = lease.checksums[table.files[ADAPTER_CONFIG]] if ADAPTER_CONFIG in table.files else None
    return tuple(table.tensors.values()), tuple(table.ties.items()), frozenset(table.files), adapter_config
