"""A second reader, which follows protocol/codec.md line by line and imports nothing from p2psync."""

import io
import math

import msgpack
import zstandard
from blake3 import blake3

LAYOUTS = {
    "BF16": (2, 7, 0xFF),
    "F16": (2, 10, 0x1F),
    "F32": (4, 23, 0xFF),
    "F8_E4M3": (1, 3, 0x0F),
    "F8_E5M2": (1, 2, 0x1F),
}


def digest(data):
    return blake3(data).digest()


def number(stream, size):
    return int.from_bytes(stream.read(size), "little")


class Bits:
    def __init__(self, data):
        self.value = int.from_bytes(data, "little")
        self.left = 8 * len(data)
        self.forms = set()

    def bits(self, count):
        taken, self.value, self.left = self.value % 2**count, self.value >> count, self.left - count
        return taken

    def zeros(self, most):
        return next((count for count in range(most) if self.bits(1)), most)

    def count(self):
        zeros = self.zeros(64)
        return 2**zeros + self.bits(zeros) - 1

    def rice(self, length):
        k = self.bits(5)
        numbers = []
        for _ in range(length):
            if (q := self.zeros(12)) < 12:
                numbers.append(q * 2**k + self.bits(k))
            else:
                self.forms.add("escape")
                numbers.append(2 ** (m := self.bits(5)) + self.bits(m))
        return numbers

    def list(self, length):
        form = "zeros" if not self.bits(1) else "runs" if self.bits(1) else "rice"
        self.forms.add(form)
        if form == "rice":
            return self.rice(length)
        numbers = []
        if form == "runs":
            m = self.count() + 1
            for run, rest in zip(self.rice(m), self.rice(m), strict=True):
                numbers += [0] * run + [rest + 1]
        return numbers + [0] * (length - len(numbers))


def read_sparse(stream, old, dtype):
    width, shift, mask = LAYOUTS.get(dtype, (1, 0, 0))
    lanes = [int.from_bytes(old[at : at + width], "little") for at in range(0, len(old), width)]
    base = stream.bits(8)
    counts = [stream.count() for _ in range(16)]
    changes = []
    for level, count in enumerate(counts):
        members = [at for at, lane in enumerate(lanes) if min(max((lane >> shift & mask) - base, 0), 15) == level]
        rank = -1
        for gap, size, flip in zip(*(stream.list(count) for _ in range(3 if count else 0)), strict=True):
            rank += 1 + gap
            changes.append((members[rank], size, flip & 1))
    for at, size, flip in changes:
        step = (size + 1 - flip) * (-1 if stream.bits(1) else 1)
        lanes[at] = (lanes[at] + step) % 2 ** (8 * width) ^ flip << (8 * width - 1)
    assert 0 <= stream.left < 8
    return b"".join(lane.to_bytes(width, "little") for lane in lanes)


def read_dense(payload):
    stream = io.BytesIO(payload)
    width = number(stream, 1)
    planes = [zstandard.decompress(stream.read(number(stream, 4))) for _ in range(width)]
    if width == 1:
        return planes[0]
    rotated = (int.from_bytes(bytes(lane), "little") for lane in zip(*planes, strict=True))
    return b"".join((lane >> 1 | (lane & 1) << (8 * width - 1)).to_bytes(width, "little") for lane in rotated)


def read_table_block(stream):
    block = stream.read(number(stream, 4))
    return block and zstandard.decompress(block)


def read_frames(stream, end, table, old):
    """For entries of one segment each. Returns their bytes by name, and the root."""
    entries = msgpack.unpackb(table)[0]
    new = {}
    assert all(0 < math.prod(shape) <= 2**18 for _, _, shape in entries)
    while stream.tell() < end:
        (name, dtype, _), codec, length = entries[number(stream, 4)], number(stream, 1), number(stream, 4)
        expected = stream.read(32)
        payload = stream.read(length)
        new[name] = read_sparse(Bits(payload), old[name], dtype) if codec == 1 else read_dense(payload)
        assert digest(new[name]) == expected
    new = {name: new[name] if name in new else old[name] for name, _, _ in entries}
    return new, digest(b"p2psync root\0" + digest(table) + b"".join(map(digest, new.values())))
