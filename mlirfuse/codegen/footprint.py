"""What an emitted kernel needs at each launch, besides its arguments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    """Workspace for each part of a tile of rows, and 32-bit counters for each such tile.

    Counters are zero before and after a launch.
    """

    workspace_bytes: int = 0
    counters: int = 0
    cached_bytes: int = 0  # CPU: instead, for each element of each thread's row
