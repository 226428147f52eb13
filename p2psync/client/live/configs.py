"""The side files that a live model brings along."""

from p2psync.client.live import wrappers


def config_files(model: object) -> dict[str, bytes]:
    """A Transformers model's config, without which a follower's checkpoint could not be loaded."""
    to_json = getattr(getattr(wrappers.unwrapped(model), "config", None), "to_json_string", None)
    return {"config.json": to_json().encode()} if callable(to_json) else {}
