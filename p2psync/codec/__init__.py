"""Weights as bits: how they are cut into segments, hashed, compared and coded as frames.

How a segment becomes a frame:

1. `table` lists a version's tensors and side files, and cuts each into segments of 1 MiB.
2. `dtypes` views a segment's bytes as lanes, one unsigned integer for each weight.
3. `changes` compares the old lanes with the new, and gives the positions and values of those that differ.
4. `sparse` codes that change: `ranks` turns it into small numbers, and `rice` writes those as a stream of bits.
   Where there is no old segment, or most of it differs, `dense` compresses the whole new segment instead.
5. `frames` puts the segment's index and the new segment's hash before the smaller payload.

A receiver undoes steps 5 to 3, and checks the hash. `manifest` joins all the segments' hashes into the version's root.
protocol/codec.md specifies the bytes.

The steps run on batches of segments, each in one kernel call that does not hold the GIL:

- `rows` describes segments and changes to a kernel, and `loading` makes such rows for any source of weights.
- `batch_encoding` makes frames, `frame_index` finds them in a patch, and `batch_decoding` opens them.
- `batch_comparing` finds a trainer's changes without coding them, and `nonfinite` notices NaNs and infinities in them.
- `change_batch` holds a batch's changes, and `bulk` writes them.

Built on those:

- `patchfile` writes and reads the standalone patch of `diff` and `apply`.
- `shares` says which segments a partial node holds, and `segment_set` is a set of segments as a bitmap.
- `choice` times the small codec and the fast one, and picks between them.
- `checksum` checks a live tensor after it is written, and `rounding` casts fp32 to bf16.

Support:

- `jit` compiles the numba kernels, `simd` has their vector steps, and `warmup` compiles them ahead of use.
- `tiles` counts ranks for `ranks`, and `runs` has the index arithmetic of batches.
- `pool` spreads segments over threads, and `scratch` has each thread's reusable buffers.
- `packing` is msgpack with a schema, `compression` is zstandard, and `limits` has the format's sizes.

Every array is a NumPy array in host memory, and its type alias says what it holds: `dtypes` has bytes, lanes and
positions, and `rows` has rows of addresses.

Of p2psync, this package may import only the single modules at the root. It knows nothing of torch or the network.
"""
