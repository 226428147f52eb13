"""Loading a version's tokenizer, with none of its own code."""

from pathlib import Path
from typing import Any

from p2psync.errors import EngineError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")


def load_tokenizer(*folders: Path) -> Any:
    """Loads the tokenizer of the first folder that has one. From a config alone, Transformers would make one up."""
    folder = next((each for each in folders if any((each / name).exists() for name in _TOKENIZER_FILES)), None)
    if folder is None:
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # they have no common base, and come with pages of advice
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise EngineError(f"Transformers cannot load the tokenizer: {cause}") from error
