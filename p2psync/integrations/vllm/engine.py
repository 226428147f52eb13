"""vLLM as the engine of `p2psync serve`."""

import os
import shutil
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from p2psync.client.checkpoints import locate, open_checkpoint
from p2psync.client.rollouts.asker import Asker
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
from p2psync.integrations.vllm.hosts.layout import HostLayout
from p2psync.integrations.vllm.hosts.other_hosts import HostsProof, OtherHosts
from p2psync.integrations.vllm.own_copy import checked_names
from p2psync.integrations.vllm.process import VllmProcess
from p2psync.integrations.vllm.update_paths import UpdatePath
from p2psync.integrations.vllm.version_checks import VllmVersion
from p2psync.ipc.lease import Lease
from p2psync.protocol.offers import Ability, Offer
from p2psync.protocol.records import Position
from p2psync.protocol.rollouts import Request, Rollout
from p2psync.store.home.home import Home
from p2psync.tensors.casting.roundable import describe_rounding

_ABILITIES = (
    Ability.EXCHANGES | Ability.TRUNCATION | Ability.CONSTRAINTS | Ability.PREFIX_CACHE | Ability.BATCHES_SEEDED
)
_MOST_CAPACITY = 512  # each request has a thread and a socket here


class VllmEngine(Engine):
    """Starts vLLM on the node's version, proves a path for updates, and keeps it current by that path.

    It owns a `VllmProcess`, the links to any other hosts, and the files in the home's engine folder. The supervisor
    makes one for each start.
    """

    slots = 16
    offer = Offer(_ABILITIES | Ability.IMAGES, capacity=slots)  # until it has started, and says more

    def __init__(self, command: list[str], api_key: str | None = None, is_open_allowed: bool = False) -> None:
        self._command = VllmCommand(command)
        self._layout = HostLayout(self._command)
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

    def first_share(self, home: Home) -> tuple[str, ...] | None:
        return self._layout.first_share(home)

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

    def generate(self, request: Request, asker: Asker) -> list[Rollout]:
        if self._process is None:
            raise EngineError("vLLM has not started yet")
        return self._process.generate(request, asker)

    def close(self) -> None:
        self._cleanup.close()

    def _load(self) -> Position:
        """Has a new vLLM load the node's version by itself, and proves an update path unless a recent proof failed."""
        session = self._context.session
        with session.lease() as lease:
            self._layout.check_share(session, lease)
        self._hosts = self._cleanup.enter_context(closing(OtherHosts(self._layout, self._context)))
        self._hosts.meet()
        remove_models(session.home)
        self._cleanup.callback(remove_models, session.home)
        with ExitStack() as proving:
            proof = None
            with self._holding(b"") as lease:
                self._layout.check_share(session, lease)
                absent_layers = self._layout.absent_layers(lease)
                checkpoint = write_model(session.home, lease)
                self._started_with = VllmVersion(lease)
                if self._started_with.is_adapter and self._layout.count > 1:
                    raise EngineError("a vLLM on several hosts cannot follow an adapter: publish the merged model")
                self._root = lease.root
                will_prove = self._context.failed_proof.count_start(self._started_with.architecture) is None
                others_parts = self._hosts.launch(will_prove)
                if will_prove:
                    proof = HostsProof(lease, engine_folder(session.home), self._layout, self._hosts)
                    proving.callback(proof.close)
                    proof.others_parts = others_parts
            process, settings = self._launch(checkpoint, absent_layers)
            if self._started_with.is_adapter:
                process.load_first_adapter(checkpoint)
            else:
                self._check_dtypes(process)
            if proof is not None:
                proof.hosts_to_prove = self._layout.count if self._layout.count > 1 and settings.replicas == 1 else 0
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

    def _launch(self, checkpoint: Path, absent_layers: list[int]) -> tuple[VllmProcess, messages.VllmSettings]:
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
            closing(VllmProcess(self._context.session, words, self._environment, self._hosts, absent_layers))
        )
        settings = self._process.wait_until_loaded()
        check_settings(settings, str(model), self._context.takes_rollouts, self._is_open_allowed)
        version.check_precision(settings)
        abilities = _ABILITIES | Ability.IMAGES if settings.takes_images else _ABILITIES
        self.offer = Offer(abilities, min(settings.capacity, _MOST_CAPACITY), settings.context)
        if settings.draft == "stays":
            self._context.say("vLLM's draft model keeps the weights that it has started with")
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
        with self._holding(b"") as lease:
            results = process.lend(lease, self._checked_names(lease, "check"), "check")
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
            with self._holding(held) as lease:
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
        names = self._checked_names(lease, "sparse" if self._path is UpdatePath.SPARSE else "dense")
        update_paths.write(process, self._path, names, lease)

    def _checked_names(self, lease: Lease, action: messages.Action) -> dict[str, str]:
        names = checked_names(self._context.session, self._started_with, lease, action)
        self._hosts.check_held(action)
        return names

    def _holding(self, engines_root: bytes) -> AbstractContextManager[Lease]:
        """Keeps the node of every host at one version. vLLM goes on serving while a host catches up."""

        def on_wait(needed: Position) -> None:
            self.check()
            if self._process is not None and needed.term != self._process.position.term:
                self._process.pause()  # what it serves may have come from a key that has been replaced

        return self._hosts.holding(engines_root, on_wait)
