"""vLLM as the engine of `p2psync serve`."""

import os
import shutil
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from p2psync.client.checkpoints import locate, open_checkpoint
from p2psync.client.rollouts import payloads
from p2psync.codec.dtypes import BITS
from p2psync.codec.rows import WIDTH
from p2psync.codec.table import Entry
from p2psync.errors import EngineError, Error
from p2psync.integrations.serving.adapter_base import name_of_base
from p2psync.integrations.serving.api_keys import check_api_key, check_exposure
from p2psync.integrations.serving.engine import Engine, Overtaken, RestartNeeded, ServeContext
from p2psync.integrations.serving.engine_folder import engine_folder, remove_models, write_model
from p2psync.integrations.serving.engine_process import check_program, with_model
from p2psync.integrations.serving.proof import NoProofError, Proof
from p2psync.integrations.serving.startup_files import GENERATION_CONFIG
from p2psync.integrations.vllm import launch, messages, update_paths
from p2psync.integrations.vllm.command import KEY_VARIABLE, VllmCommand, check_settings
from p2psync.integrations.vllm.process import VllmProcess
from p2psync.integrations.vllm.update_paths import UpdatePath
from p2psync.integrations.vllm.version_checks import VllmVersion
from p2psync.ipc.lease import Lease
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.tensors.casting.roundable import describe_rounding


class VllmEngine(Engine):
    """Starts vLLM on the node's version, proves a path for updates, and keeps it current by that path.

    It owns a `VllmProcess`, and the files in the home's engine folder. The supervisor makes one for each start.
    """

    slots = 16  # vLLM batches all that it is given

    def __init__(self, command: list[str], api_key: str | None = None, is_open_allowed: bool = False) -> None:
        self._command = VllmCommand(command)
        check_api_key(api_key)
        if self._command.host is not None:
            check_exposure(self._command.host, api_key is not None or self._command.has_own_key, is_open_allowed)
        check_program(command)
        self._is_open_allowed = is_open_allowed
        self._installation = launch.survey(command)
        self._environment = launch.environment(self._installation)
        if api_key is not None:
            self._environment[KEY_VARIABLE] = api_key
        self._cleanup = ExitStack()
        self._process: VllmProcess | None = None
        self._path = UpdatePath.RESTART
        self._root = b""  # of what all workers hold

    @property
    def last_pause(self) -> float:
        """In seconds, for which the last update or reload held requests up."""
        return 0.0 if self._process is None else self._process.last_pause

    def start(self, context: ServeContext) -> Position:
        self._context = context
        loaded = self._load()
        try:
            return self.update()  # the node may have moved on meanwhile. This also opens vLLM's port.
        except RestartNeeded as cause:
            assert self._process is not None
            raise Overtaken(cause, loaded, partial(self._process.resume, loaded)) from cause

    def update(self) -> Position:
        return self._go_to_the_nodes_version(self._root)

    def reload(self) -> Position:
        return self._go_to_the_nodes_version(b"")

    def check(self) -> None:
        if self._process is not None:
            self._process.check()

    def generate(self, request: Request) -> list[Rollout]:
        if self._process is None:
            raise EngineError("vLLM has not started yet")
        return self._process.call(messages.Generate(payloads.encode(request)), list[Rollout])

    def close(self) -> None:
        self._cleanup.close()

    def _load(self) -> Position:
        """Has a new vLLM load the node's version by itself, and proves an update path unless a recent proof failed."""
        session = self._context.session
        remove_models(session.home)
        self._cleanup.callback(remove_models, session.home)
        with ExitStack() as proving:
            proof = None
            with session.lease("apply") as lease:
                checkpoint = write_model(session.home, lease)
                self._started_with = VllmVersion(lease)
                self._root = lease.root
                if self._context.failed_proof.count_start(self._started_with.architecture) is None:
                    proof = proving.enter_context(closing(Proof(lease, engine_folder(session.home))))
            process, settings = self._launch(checkpoint)
            if self._started_with.is_adapter:
                process.load_first_adapter(checkpoint)
            else:
                self._check_dtypes(process)
            if proof is not None:
                self._prove(process, settings, proof)
        return lease.position

    def _prove(self, process: VllmProcess, settings: messages.VllmSettings, proof: Proof) -> None:
        version = self._started_with
        names = None if version.is_adapter else version.names_in(version)
        try:
            self._path = update_paths.prove_a_path(process, settings, proof, names, self._context.say)
        except EngineError as error:
            self._context.say(
                f"vLLM is restarted for each version, because updates have not passed their proof: {error}"
            )
            if not isinstance(error, NoProofError):
                self._context.failed_proof.note(version.architecture, str(error))
                raise RestartNeeded("the proof may have left other weights in vLLM") from error

    def _launch(self, checkpoint: Path) -> tuple[VllmProcess, messages.VllmSettings]:
        version = self._started_with
        model = self._find_base() if version.is_adapter else checkpoint
        flags = launch.flags_for(self._context.takes_rollouts, version.adapter_rank if version.is_adapter else None)
        if version.is_adapter and "tokenizer_config.json" in version.table.files:
            flags["--tokenizer"] = [str(checkpoint)]
            with suppress(OSError):  # vLLM looks for one beside a tokenizer, and logs errors without it
                shutil.copyfile(model / "config.json", checkpoint / "config.json")
        if version.is_adapter and GENERATION_CONFIG in version.table.files:
            flags["--generation-config"] = [str(checkpoint)]
        socket = self._command.value("--uds")
        if socket and not os.path.lexists(socket):
            self._cleanup.callback(Path(socket).unlink, missing_ok=True)  # vLLM leaves it, and then cannot start
        self._context.say(f"Starting vLLM {self._installation.vllm} on version {version.version}")
        words = with_model(launch.with_flags(self._command, flags), model)
        self._process = self._cleanup.enter_context(
            closing(VllmProcess(self._context.session, words, self._environment))
        )
        settings = self._process.wait_until_loaded()
        check_settings(settings, str(model), self._context.takes_rollouts, self._is_open_allowed)
        version.check_precision(settings)
        return self._process, settings

    def _find_base(self) -> Path:
        name = name_of_base(self._started_with.config, self._context.base)
        try:
            path = locate(name).absolute()
            self._started_with.check_base(open_checkpoint(path).table, name)
        except Error as error:
            raise EngineError(f"the adapter cannot be loaded onto its base: {error}. Give one with --base") from error
        return path

    def _check_dtypes(self, process: VllmProcess) -> None:
        """Has the workers compare dtypes, which only they know. Any version with the same tensors will do for that."""
        with self._context.session.lease() as lease:
            self._check_copy(lease, [])
            model = VllmVersion(lease)
            self._started_with.check_tensors(model)
            results = process.lend(lease, self._started_with.names_in(model), "check")
        rounded = {name: dtype for result in results for name, dtype in result.rounded.items()}
        if rounded:
            self._context.say(describe_rounding("vLLM", rounded, rounded[min(rounded)]))

    def _go_to_the_nodes_version(self, held: bytes) -> Position:
        """Writes the node's version and resumes vLLM. If this raises, vLLM stays paused.

        `held` is the root of what vLLM is trusted to hold, and is empty to write all weights.
        """
        assert self._process is not None
        self._root = b""
        try:
            with self._context.session.lease("apply", held) as lease:
                if lease.root != held:
                    self._write(self._process, lease)
                else:
                    self._process.pause()
        except Exception:
            with suppress(Error):
                self._process.pause()
            raise
        self._root = lease.root
        self._process.resume(lease.position)
        return lease.position

    def _write(self, process: VllmProcess, lease: Lease) -> None:
        if self._path is UpdatePath.RESTART:
            raise RestartNeeded(f"vLLM must load version {lease.position.version} by itself, as updates are not proved")
        self._check_copy(lease, _read_whole(lease, self._path))
        model = VllmVersion(lease)
        self._started_with.check_successor(model, lease)
        update_paths.write(process, self._path, self._started_with.names_in(model), lease)

    def _check_copy(self, lease: Lease, tensors: list[Entry]) -> None:
        """Checks those tensors, and the side files, in the node's memory against their checksums."""
        assert lease.weights is not None
        entries = [*tensors, *lease.weights.table.files.values()]
        self._context.session.check_copy(lease, entries)


def _read_whole(lease: Lease, path: UpdatePath) -> list[Entry]:
    """The tensors that workers will read from the node's memory. Changes were verified as they were decoded."""
    assert lease.weights is not None
    table = lease.weights.table
    if path is not UpdatePath.SPARSE or lease.changes is None:
        return list(table.tensors.values())
    entries = set[Entry]()
    for changes in lease.changes:
        numbers = table.entry_numbers[changes.segments].tolist()
        for number, width in set(zip(numbers, changes.slots[:, WIDTH].tolist(), strict=True)):
            if 8 * width != BITS.get(table.entries[number].dtype):
                entries.add(table.entries[number])
    return list(entries)
