"""A trainer's node's encoding of one step, in this process, with no node around it."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from p2psync.protocol.records import ATTEMPT_BYTES, NOTHING, Header, public_key_of, swarm_id
from p2psync.store.disk.patch_log import StoredPatch
from p2psync.store.disk.snapshot import SealedManifest
from p2psync.store.home.home import Home
from p2psync.store.memory.changeset import ChangeSet
from p2psync.store.memory.draft import Draft
from p2psync.store.memory.encoder import PatchEncoder
from p2psync.store.memory.residence import Residence
from p2psync.store.store import Store
from p2psync.tensors.capturing.capture import Capture
from p2psync.tensors.capturing.items import source_items
from p2psync.tensors.tensor_source import TensorSource
from simulations.bench.steps import BUILD, State, Step

_KEY = Ed25519PrivateKey.generate()


@contextmanager
def node_encoding(step: Step) -> Iterator[Callable[[], object]]:
    """Gives a function that encodes the step's changes on the calling thread, and may be called again."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=BUILD) as folder:
        home = Home(Path(folder))
        home.create()
        store = Store(home, public_key_of(_KEY), 1, Residence.MEMORY)

        draft, changes = _capture(store, step.old)
        header = _next_header(store, draft)
        patch = store.log.arriving(header.attempt)
        sealed = _encode(store, draft, changes, header, patch)
        store.record(sealed, patch)
        store.commit(draft, sealed)

        draft, changes = _capture(store, step.new)
        header = _next_header(store, draft)
        patch = store.log.arriving(header.attempt)
        yield lambda: _encode(store, Draft(draft.base, draft.table, home.scratch, changes), changes, header, patch)


def _capture(store: Store, state: State) -> tuple[Draft, ChangeSet]:
    """Does the client's part: finds what differs from the store's weights."""
    base = None if store.current_in_memory is None else store.current_in_memory.weights
    capture = Capture(base, store.home.scratch, 1)
    capture.add(source_items(TensorSource(state)))
    table, changes, _ = capture.finish()
    return Draft(base, table, store.home.scratch, changes), changes


def _next_header(store: Store, draft: Draft) -> Header:
    parent = store.held
    last = NOTHING if parent is None else parent.position
    parent_root = b"" if parent is None else parent.root
    position = last._replace(version=last.version + 1)
    attempt = secrets.token_bytes(ATTEMPT_BYTES)
    return Header(swarm_id(public_key_of(_KEY)), attempt, position, last, parent_root, draft.table.size)


def _encode(store: Store, draft: Draft, changes: ChangeSet, header: Header, patch: StoredPatch) -> SealedManifest:
    return PatchEncoder(draft, changes, patch, 1).encode(header, store.held, None, _KEY, lambda part: None)
