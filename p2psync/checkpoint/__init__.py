"""Checkpoints: weights in safetensors files and Hugging Face folders, read and written without torch.

- `reader`: a checkpoint as a source of segments.
- `writer`: writing a checkpoint whole or not at all.
- `out_folder`: the folder that `join --out` keeps at the newest version.
- `weight_files`: which files of a folder hold the weights.
- `trainer_layouts`: where in a step's folder a trainer saves its model, and the step in a folder's name.
- `dcp_metadata`: where a torch.distributed.checkpoint folder has each tensor.
- `side_files`: which other files travel with them.
- `file_access`: reading those files, with errors that name the cure.
- `file_names`: what a file's name says about it.
- `rival_weights`: refusing a folder that also holds a different save of the model.
- `tensor_names`: taking wrappers' prefixes off the names of tensors.
- `ties`: finding the tensors that are stored twice.
- `cast_base`: reading a base model in the swarm's dtype.

It may import `system`, `codec` and `errors`.
"""
