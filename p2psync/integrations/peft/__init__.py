"""Publishing a PEFT model: merged into its base, or the adapter alone.

- `publishing`: `publish`, which chooses between the two.
- `merging`: merged weights, and what prevents merging.
- `adapter`: the adapter alone, and the checks that it is right on its base.
- `stored_base`: compares the trainer's base with the one on disk.
- `models`: finds a PEFT model's base.

It may import PEFT, Transformers, `tensors`, `client` and the packages beneath those.
"""

from p2psync.system.extras import require

require("peft", "peft")

from p2psync.integrations.peft.publishing import publish  # noqa: E402

__all__ = ["publish"]
