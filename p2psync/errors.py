"""Every error that p2psync raises on purpose. A message names the cause and, where it can, the cure."""


class Error(Exception):
    """The base of all p2psync errors."""


class FormatError(Error):
    """Bytes from a file or a peer are damaged, or come from a newer format."""


class MismatchError(Error):
    """A patch or a version does not fit the weights that it was applied to."""


class UsageError(Error, ValueError):
    """An argument is of the wrong kind, or out of range."""


class CheckpointError(Error):
    """A checkpoint is missing, damaged or cannot be written."""


class InviteError(Error):
    """An invite is malformed, belongs to another swarm, or was refused."""


class HomeError(Error):
    """A home is damaged, or of the wrong kind."""


class HomeInUseError(HomeError):
    """Another node runs in the home."""


class NetworkError(Error):
    """An address is malformed, or a port cannot be opened."""


class NodeError(Error):
    """The node process is gone, or cannot do its work."""


class NoRoomError(NodeError):
    """The weights do not fit this host's memory, or `max_disk`."""


class NotReadyError(Error):
    """The node holds no verified version."""


class NotKeptError(Error):
    """The home cannot rebuild the version that was asked for. The message names those that it can."""


class ForkError(Error):
    """Two trainers have published with one key, or would if this one went on."""


class ReplacedError(Error):
    """Another trainer has taken the swarm over, or this trainer's key has been replaced."""


class EngineError(Error):
    """An inference engine has ended, or cannot take a version or a request."""


class QueueFullError(Error):
    """The trainer's node already has as many calls for rollouts as it takes."""


class MissingExtraError(Error, ImportError):
    """An integration's own packages are not installed."""


class ScenarioError(Error):
    """A scenario for the simulator is missing, malformed or impossible."""


class NotConvergedError(Error):
    """A simulated swarm left nodes behind."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait ran out of time. The message says what the node was waiting for."""
