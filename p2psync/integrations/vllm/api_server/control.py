"""Carrying out the control requests that `serve` sends to vLLM's API server."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Literal

from vllm import envs
from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
from vllm.lora.request import LoRARequest

from p2psync.client.rollouts.asker import Asker
from p2psync.codec.packing import unpack
from p2psync.errors import EngineError, Error, UsageError
from p2psync.integrations.vllm import messages, plugin_env
from p2psync.integrations.vllm.api_server.generation import Generator
from p2psync.integrations.vllm.api_server.key_check import ApiKeyMiddleware, keys_of
from p2psync.integrations.vllm.api_server.probe import probe
from p2psync.ipc import payloads
from p2psync.ipc.framing import LENGTH_PREFIX, framed
from p2psync.ipc.requests import NodeReply
from p2psync.ipc.status import Failure
from p2psync.protocol.records import NOTHING
from p2psync.protocol.rollouts import Delta, Reply, Request

logger = logging.getLogger("vllm.p2psync")  # so that it goes where vLLM's own log does

_ADAPTER_ID = 2**30  # vLLM counts the user's own adapters from 1
_DRAFTS_WITHOUT_WEIGHTS = ("ngram", "ngram_gpu", "suffix")


class ControlHandler:
    """Answers `serve` on a private socket, and keeps vLLM's port shut until the first `Resume`.

    It owns that socket, and knows the position and the adapter that vLLM serves. `plugins.Endpoint` makes it.
    """

    def __init__(self, app: Any) -> None:
        self._keys = keys_of(app.state.args)
        if self._keys:
            app.add_middleware(ApiKeyMiddleware, keys=self._keys)
        self._state = app.state
        self._position = NOTHING
        self._adapter: Any = None
        self._has_resumed = asyncio.Event()
        self._has_started = asyncio.Event()
        their_lifespan = app.router.lifespan_context

        @asynccontextmanager
        async def lifespan(app: Any) -> AsyncIterator[Any]:
            async with their_lifespan(app) as state:
                self._has_started.set()
                yield state

        app.router.lifespan_context = lifespan

    async def run_until_resumed(self, client: Any, args: Any) -> None:
        """Starts taking requests, and returns at the first `Resume`. vLLM does not listen on its port before that."""
        self._client = client
        self._args = args
        self._generator = Generator(client, self._state, lambda: self._position)
        self._server = await asyncio.start_unix_server(self._answer, os.environ[plugin_env.CONTROL_SOCKET_VARIABLE])
        await self._has_resumed.wait()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            (length,) = LENGTH_PREFIX.unpack(await reader.readexactly(LENGTH_PREFIX.size))
            body = await reader.readexactly(length)
            try:
                envelope = unpack(body, messages.ControlEnvelope, "a request for vLLM")
                envelope.check(os.environ[plugin_env.SECRET_VARIABLE])
                if isinstance(envelope.request, messages.Generate):
                    reply = NodeReply(None, await self._generate(envelope.request, reader, writer))
                else:
                    reply = NodeReply(None, await self._perform(envelope.request))
            except Error as error:
                reply = NodeReply(Failure.of(error))
            except Exception as error:  # vLLM's have no common base
                logger.exception("A request from p2psync failed")
                reply = NodeReply(Failure.of(EngineError(f"vLLM failed: {error.__cause__ or error!r}")))
            writer.write(framed(reply))
            await writer.drain()

    async def _generate(
        self, asked: messages.Generate, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> messages.Generated:
        """Sends any deltas at once, and returns the last message. `serve` cancels by hanging up."""

        def stream(delta: Delta) -> None:
            writer.write(framed(NodeReply(None, messages.Generated(delta))))

        request = payloads.decode(asked.request, Request)
        work = asyncio.create_task(self._generator.generate(request, Asker(stream if asked.is_streamed else None)))
        hang_up = asyncio.create_task(reader.read(1))
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            reply = Reply(work.result()) if work.done() else Reply(error="the request was cancelled")
        except UsageError as error:
            reply = Reply.of_error(error)
        finally:
            work.cancel()
            hang_up.cancel()
        return messages.Generated(reply=reply)

    async def _perform(self, request: messages.ControlRequest) -> object:
        client = self._client
        match request:
            case messages.Describe():
                return await self._describe()
            case messages.Probe(tokens):
                await client.resume_generation()
                return await probe(client, tokens)
            case messages.Pause():
                # Requests keep their tokens and lose their cache, which the new weights then compute again.
                await client.pause_generation(mode="keep", clear_cache=True)
            case messages.WriteWeights(is_for_draft):
                await (client.start_draft_weight_update() if is_for_draft else client.start_weight_update())
                await client.update_weights(WeightTransferUpdateRequest())
                await client.finish_weight_update()
            case messages.LoadAdapter(path):
                await self._load_adapter(path)
            case messages.Resume(position):
                await client.update_weight_version(str(position.version))
                self._position = position
                await client.resume_generation()
                self._has_resumed.set()
                await self._has_started.wait()
        return None

    async def _describe(self) -> messages.VllmSettings:
        config = self._client.vllm_config
        parallel = config.parallel_config
        model = config.model_config
        adapters = config.lora_config
        is_on = {
            "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb,
            "--offload-group-size": config.offload_config.prefetch.offload_group_size,
            "--enable-eplb": parallel.enable_eplb,
        }
        return messages.VllmSettings(
            workers=parallel.world_size * parallel.data_parallel_size,
            replicas=parallel.data_parallel_size,
            has_unknown_hosts=parallel.nnodes == 1 and parallel.data_parallel_size_local < parallel.data_parallel_size,
            api_servers=getattr(self._args, "api_server_count", None) or 1,
            dtype=str(model.dtype).removeprefix("torch."),
            adapter_dtype=None if adapters is None else str(adapters.lora_dtype).removeprefix("torch."),
            quantization=model.quantization,
            logprobs_mode=model.logprobs_mode,
            has_outside_cache=config.kv_transfer_config is not None or config.ec_transfer_config is not None,
            model=model.model_weights or model.model,
            load_format=str(config.load_config.load_format),
            refused_flags=tuple(flag for flag, value in is_on.items() if value),
            requantises_fp8=envs.VLLM_USE_DEEP_GEMM_E8M0,
            host=None if self._args.uds else self._args.host or "",
            has_key=bool(self._keys),
            vocabulary=model.get_vocab_size(),
            context=model.max_model_len,
            capacity=config.scheduler_config.max_num_seqs * parallel.data_parallel_size,
            takes_images=model.is_multimodal_model,
            draft=await self._describe_draft(),
        )

    async def _describe_draft(self) -> Literal["follows", "stays"] | None:
        config = self._client.vllm_config
        draft = getattr(config.speculative_config, "draft_model_config", None)
        if draft is None or config.speculative_config.method in _DRAFTS_WITHOUT_WEIGHTS:
            return None
        if os.path.realpath(draft.model) != os.path.realpath(config.model_config.model):
            return "stays"
        # vLLM updates a draft only if every worker has it, and in a pipeline only the last stage does.
        return "follows" if all(await self._client.collective_rpc("supports_draft_weight_updates")) else "stays"

    async def _load_adapter(self, path: str) -> None:
        if not await self._client.add_lora(LoRARequest(plugin_env.PLUGIN_NAME, _ADAPTER_ID, path, load_inplace=True)):
            raise EngineError("vLLM has not taken the adapter")
        if self._adapter is None:
            self._adapter = LoRARequest(plugin_env.PLUGIN_NAME, _ADAPTER_ID, path)
            add_request = self._client.add_request

            # Every route ends here, so none answers with the bare base, whichever model its request names.
            def add_request_with_adapter(*args: Any, lora_request: Any = None, **options: Any) -> Any:
                return add_request(*args, lora_request=lora_request or self._adapter, **options)

            self._client.add_request = add_request_with_adapter
