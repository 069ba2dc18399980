"""What an emitted kernel needs at each launch, besides its arguments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    """Per part of a tile of rows. Counters are 32 bits, and are zero before and after a launch."""

    workspace_bytes: int = 0
    counters: int = 0
