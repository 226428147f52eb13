"""`profile`: what patches would save on the checkpoints of a run.

- `run`: finds the checkpoints, and shows the tables and the advice.
- `measure`: the sizes of the patch between two checkpoints.
- `quantisation`: what `--quantize` does to the patches and to the weights.
- `report`: the totals over all steps, and the JSON.
- `plot`: the picture.

This package may import `cli.ui` and the packages below `cli`.
"""
