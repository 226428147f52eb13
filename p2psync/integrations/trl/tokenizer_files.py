"""The files of a tokenizer that may change during a run."""

import tempfile
from pathlib import Path
from typing import Any

from p2psync.checkpoint.side_files import side_files

_SETTINGS = (
    "chat_template",
    "response_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
    "special_tokens_map",
    "extra_special_tokens",
    "added_tokens_decoder",
    "model_max_length",
    "vocab_size",
)
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


class TokenizerFiles:
    """Gives what `save_pretrained` writes for a tokenizer or a processor, at each step of a trainer.

    Saving a large vocabulary takes far longer than a look at all else, so this keeps the last files, and saves again
    only when something else differs. `PublishCallback` and `WeightTransfer` each own one.
    """

    def __init__(self) -> None:
        self._tokenizer: object = None
        self._state = ""
        self._files: dict[str, bytes] = {}

    def of(self, tokenizer: Any) -> dict[str, bytes]:
        """Returns the tokenizer's files by name. There are none for None."""
        if tokenizer is None:
            return {}
        if tokenizer is not self._tokenizer or _state_of(tokenizer) != self._state:
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save_pretrained(folder)
                self._files = side_files(Path(folder))
            self._tokenizer = tokenizer
            self._state = _state_of(tokenizer)  # only now, since saving a processor alters its tokenizer
        return self._files


def _state_of(tokenizer: Any) -> str:
    """Its settings as text.

    The padding and truncation that each call leaves in the backend are left out. They mean nothing to the next call,
    and every change to the files restarts the engines.
    """
    names = [*_SETTINGS, *getattr(tokenizer, "init_kwargs", {})]
    state = [getattr(tokenizer, name, None) for name in names if name not in ("vocab", "merges")]
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        stages = [getattr(backend, name) for name in _STAGES]
        state += [id(backend), *(None if stage is None else stage.__getstate__() for stage in stages)]
    if hasattr(tokenizer, "to_json_string"):  # a processor, or one of its parts
        state.append(tokenizer.to_json_string())
    if hasattr(tokenizer, "get_attributes"):
        state += [_state_of(getattr(tokenizer, name)) for name in tokenizer.get_attributes()]
    return repr(state)
