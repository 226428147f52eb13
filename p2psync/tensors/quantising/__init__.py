"""Quantised versions: making them from a trainer's weights, and reading them back as plain floats.

- `formats`: the three formats, and the tensors in which each stores a layer.
- `plan`: `QuantisationPlan` decides which layers are quantised.
- `linear_layers`: finds an architecture's linear layers and experts.
- `config`: the `quantization_config` that tells loaders all that.
- `quantiser`: quantises some layers, or one rank's shards of them, a slab at a time.
- `block_grid`: which blocks of a layer a shard reaches into.
- `arithmetic`: scales and rounding, in torch operations for any device.
- `kernels`: the same rounding for a CPU, many times faster.
- `dequantising`: recognises the quantised layers of a version, and works out their weights.

`formats` and `dequantising` import no torch. It may import `casting` and the packages that that may import.
"""
