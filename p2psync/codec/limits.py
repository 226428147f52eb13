"""The sizes that the format fixes."""

SEGMENT_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = SEGMENT_BYTES + (SEGMENT_BYTES >> 4)  # of a frame; a dense one never grows this much
MAX_SEGMENTS = 1 << 21  # 2 TiB
MAX_TABLE_BYTES = 64 << 20
MAX_NAMES = 1 << 20  # tensors, ties and side files together; a quantised model of 1T weights has about 300,000
MAX_NAME_LENGTH = 4096
MAX_RANK = 64
MAX_DIMENSIONS = 1 << 22  # of all shapes together
MAX_SIDE_FILES = 200  # each is open while a checkpoint is written, and macOS allows a process 256
MAX_SIDE_FILE_BYTES = 1 << 30  # together, as clients read them into memory
