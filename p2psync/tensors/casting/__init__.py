"""Casting: the dtype in which each tensor travels. Dtypes have safetensors' names, such as "BF16".

- `cast_plan`: `CastPlan` decides each tensor's dtype, and spares those that must stay as they are or in fp32.
- `scales`: recognises quantisation scales, which are never cast.
- `cast_config`: rewrites the dtype that a cast model's config.json states.
- `conversion`: converts floats that are held as bytes. It is the only module here that imports torch.
- `roundable`: which of the spared tensors a worker may hold rounded all the same.

A trainer's live tensors are cast as they are read, in `capturing/live_weights.py`.
It may import `huggingface`, and nothing else of `tensors`.
"""
