"""Weights as bits: how they are cut into segments, hashed, compared and coded as frames.

How a segment becomes a frame:

1. `table` lists a version's tensors and side files, and cuts each into segments of 1 MiB.
2. `dtypes` views a segment's bytes as lanes, one unsigned integer for each weight.
3. `changes` compares the old lanes with the new, and gives the positions and values of those that differ.
4. `sparse` codes that change: `ranks` turns it into small numbers, and `rice` writes those as a stream of bits.
   Where there is no old segment, or most of it differs, `dense` compresses the whole new segment instead.
5. `frames` keeps the smaller payload, and puts the segment's index and the new segment's hash before it.

A receiver undoes steps 5 to 3 with `frames.open_frame`, which checks the hash. `manifest` joins all the segments'
hashes into the version's root. protocol/codec.md specifies the bytes.

Built on those steps:

- `patchfile` writes and reads the standalone patch of `diff` and `apply`.
- `choice` times the small codec and the fast one, and picks between them.
- `bulk` writes the changes to many segments in one call, and `checksum` checks a live tensor afterwards.
- `rounding` casts fp32 to bf16.

Support:

- `jit` compiles the numba kernels, `simd` has their vector steps, and `warmup` compiles them ahead of use.
- `pool` spreads segments over threads, and `scratch` has each thread's reusable buffers.
- `packing` is msgpack with a schema, `compression` is zstandard, and `limits` has the format's sizes.

Every array is a NumPy array in host memory, and its type alias says what it holds: `dtypes` has bytes, lanes and
positions, and `bulk` has rows of addresses.

Of p2psync, this package may import only the single modules at the root. It knows nothing of torch or the network.
"""
