"""The sizes that the format fixes."""

SEGMENT_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = SEGMENT_BYTES + (SEGMENT_BYTES >> 4)  # of a frame; a dense one never grows this much
MAX_SEGMENTS = 1 << 21  # 2 TiB
MAX_TABLE_BYTES = 64 << 20
