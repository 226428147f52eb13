"""Everything that touches a user's tensors: reading a trainer's weights, and writing a worker's.

Each subpackage may import those above it in this list, except that `capturing` and `writing` never import each other.

- `sharding/`: which bytes of a DTensor one rank holds.
- `rearranging/`: the same weights under a live model's names and layouts, and under a checkpoint's.
- `huggingface/`: what Transformers says of a model: its config files, its tensors' names and dtypes, its size.
- `casting/`: the dtype in which each tensor travels, and which tensors a worker may hold rounded.
- `quantising/`: publishing linear layers in fp8 or int4, and reading them back.
- `comparing/`: comparing tensors on their own device, a slab at a time.
- `capturing/`: comparing a trainer's weights with the node's, and refusing what must not be published.
- `writing/`: writing a version, or a patch, into live tensors in place.

The modules here are shared by those, and import none of them but as noted:

- `views`: a tensor as a table entry and as bytes, and the checks that it can travel or be written.
- `described`: the same for tens of thousands of tensors at once, with a table that is reused from call to call.
- `tensor_source`: a mapping of tensors as weights that the codec reads.
- `device`: copying bytes between the host and an accelerator.
- `boxes`: reaching part of a strided tensor without copying it.
- `overlap`: whether tensors share memory.
- `wrappers`: seeing through DDP, torch.compile and the like, to a model and its tensors' names.
- `partitioned`: refusing weights that DeepSpeed ZeRO-3 or FSDP1 has not gathered.
- `torch_files`: reading .pt and .bin checkpoints safely.
- `dcp_files`: reading torch.distributed.checkpoint folders, likewise. It imports `sharding`.
- `errors`: the errors that several of these raise.

Outside itself it may import `ipc`, `store`, `checkpoint`, `system`, `codec` and `errors`.

Publishing a safetensors checkpoint must not import torch, which takes seconds. So no `__init__.py` here imports
anything, and each subpackage says which of its modules need no torch. Of those here, `partitioned` and `errors` do not.
"""
