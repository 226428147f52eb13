"""What the name of a file of weights says: that it is a shard, an index, unfinished, or another form of a model."""

import re
from pathlib import PurePosixPath

UNFINISHED = re.compile(r"^(\.|tmp[._-]?)|[._-](tmp|partial|incomplete|temp(?=(\.[a-z]+)?$))(?=\.|$)")

_SHARD = re.compile(r"-[0-9]+-of-([0-9]+)(?=(\.\w+)?\.[a-z]+$)")  # Diffusers has put a variant, like fp16, after it
_INDEX = re.compile(r"(.+\.(?:safetensors|bin|pth?))(?:\.\w+)?\.index(?:\.\w+)?\.json")
_NUMBERED = re.compile(r"(?:pytorch_|adapter_)?model[-_](0[0-9]*)")
_PIECE = re.compile(r"(?<![a-z])(shard|part|rank)[-_]?[0-9]+$")
_WORDS_OF_ANY_SHARD = re.compile(
    r"shard|part|rank|world|size|[tpde]p|pytorch|fsdp|model|weights?|checkpoint|ckpt|te?mp"
)


def shard_count(name: str) -> int | None:
    """The M of `-N-of-M`."""
    numbers = _SHARD.search(name)
    return None if numbers is None else int(numbers[1])


def unsharded(name: str) -> str:
    """The name that a shard's model would have as one file."""
    return _SHARD.sub("", name)


def indexed_name(name: str) -> str | None:
    """For an index, the name that its model would have as one file. None for any other file."""
    found = _INDEX.fullmatch(name)
    return None if found is None else found[1]


def model_name(name: str) -> str:
    """The same for each format and sharding of one model, like model.safetensors and pytorch_model.bin."""
    stem = PurePosixPath(unsharded(name)).stem.removesuffix(".safetensors")
    return stem.removeprefix("pytorch_").removesuffix("_fsdp")


def is_provisional(name: str, folder_name: str) -> bool:
    """Whether trainers give such a name to a shard until their save ends, like model-00001 or tmp-rank0."""
    stem = PurePosixPath(name).stem
    if numbered := _NUMBERED.fullmatch(stem):
        number = int(numbered[1])
        is_the_step = number > 1 and number in map(int, re.findall("[0-9]+", folder_name))
        return not is_the_step
    is_piece = _PIECE.search(stem) is not None and "lora" not in stem.lower()  # an adapter's rank is no process
    return is_piece or UNFINISHED.search(name) is not None


def is_piece_of_something_else(name: str, model: str = "model") -> bool:
    """Whether it is named like a shard, but not of `model`. Trainers also save a dataloader_rank0.pt for each rank."""
    stem = PurePosixPath(name).stem
    words = set(re.findall("[a-z]+", stem.lower())) - set(re.findall("[a-z]+", model.lower()))
    return _PIECE.search(stem) is not None and not all(map(_WORDS_OF_ANY_SHARD.fullmatch, words))


TORCH_SUFFIXES = (".pt", ".pth", ".bin")
DCP_METADATA = ".metadata"  # of a torch.distributed.checkpoint folder, whose other files have the next suffix
DCP_SUFFIX = ".distcp"
STATE_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module")  # trainers nest a state dict in these
WEIGHT_SUFFIXES = (".safetensors", *TORCH_SUFFIXES)
_STATE_NAME = re.compile(
    r"(?<![a-z])(optim|optimi[sz]ers?|scheduler|scaler|sampler|rng|random_states?|training_args|trainer_state)(?![a-z])"
)
SECRET_NAME = re.compile(r"^\.|(?<![a-z])(invite|secrets?|credentials?|passwords?|keys?)(?![a-z])")


def may_hold_weights(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES) and not (_STATE_NAME.search(name.lower()) or SECRET_NAME.search(name.lower()))


def is_dcp_file(name: str) -> bool:
    return name == DCP_METADATA or name.endswith(DCP_SUFFIX)


def is_shard(name: str) -> bool:
    return (shard_count(name) or 1) > 1


def is_training_state(name: str) -> bool:
    return _STATE_NAME.search(name.lower()) is not None
