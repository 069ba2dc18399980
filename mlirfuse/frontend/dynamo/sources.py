"""Where a node comes from in the user's program."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import fx

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_SOURCES = torch.__path__[0]
_OWN_SOURCES = f"{Path(__file__).parents[2]}/"


def user_line(node: fx.Node) -> tuple[str | None, int]:
    return innermost_of_user(_FRAME.findall(node.meta.get("stack_trace") or ""))


def innermost_of_user(frames: Sequence[tuple[str, int | str]]) -> tuple[str | None, int]:
    """The innermost line of a stack that is neither torch's nor ours."""
    frames = [frame for frame in frames if not frame[0].startswith(_OWN_SOURCES)]
    file, line = next(
        (f for f in reversed(frames) if not f[0].startswith(_TORCH_SOURCES)),
        frames[-1] if frames else (None, 0),
    )
    return file, int(line)


def operator_name(node: fx.Node) -> str:
    """As the user called it, before any decomposition."""
    target = node.meta.get("original_aten") or node.target
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))
