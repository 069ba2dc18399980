"""Works out the launch of a chain: one request for each stage, and the table that links them."""

import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mlirfuse.dtypes import size_of
from mlirfuse.host_abi import BAND_ALIGNMENT, ChainBase, ChainHeader
from mlirfuse.host_program import Call, Chain
from mlirfuse.runtime.device import Request
from mlirfuse.runtime.kernel import Kernel
from mlirfuse.schedule.chains import rows_per_block
from mlirfuse.sizes import evaluated, product
from mlirfuse.targets import CpuTarget, Target
from mlirfuse.units import CACHE_LINE, ceil_div, padded

Word = tuple[int, int]  # a base and an addend


@dataclass(frozen=True)
class ChainRequest:
    """`symbols` are those of the largest block, which the `stages` were planned for."""

    chain: Chain
    symbols: Sequence[int]
    stages: Sequence[Request]

    @staticmethod
    def of(
        chain: Chain,
        kernels: Mapping[str, Kernel],
        symbols: Sequence[int],
        target: Target,
        *,
        adopts: bool,
    ) -> "ChainRequest":
        assert isinstance(target, CpuTarget)
        batches, rows, columns = evaluated(chain.shape, symbols)
        symbols, (batch, first, count, column, length) = list(symbols), chain.symbols
        symbols[count] = 1
        row_bytes = sum(_scratch_bytes(chain, symbols).values())
        symbols[count] = rows_per_block(batches, rows, row_bytes, chain.parts, target)
        widest = symbols[count] + max(0, sum(evaluated(chain.band, symbols))) + BAND_ALIGNMENT
        symbols[length] = min(columns, widest)
        symbols[batch], symbols[first] = batches * max(1, chain.parts) - 1, rows - symbols[count]
        symbols[column] = columns - symbols[length]
        alone = replace(target, cores=1)
        stages = [
            kernels[call.kernel].request_for(
                [symbols[n] for n in call.symbols], (), alone, adopts=adopts
            )
            for call in chain.stages
        ]
        return ChainRequest(chain, symbols, stages)

    @property
    def kinds(self) -> bytes:
        """As for a kernel, of each of the chain's values."""
        pairs = zip(self.chain.stages, self.stages, strict=True)
        kinds = {
            v: k for call, stage in pairs for v, k in zip(call.values, stage.kinds, strict=False)
        }
        return bytes(kinds[value] for value in self.chain.values)

    @property
    def rows_per_block(self) -> int:
        return self.symbols[self.chain.symbols[2]]

    @property
    def blocks(self) -> int:
        batches, rows, _ = evaluated(self.chain.shape, self.symbols)
        return batches * ceil_div(rows, self.rows_per_block)

    @property
    def written(self) -> dict[int, int]:
        """As for a kernel. Each row has its share of what a stage writes, but for totals."""
        chain, count = self.chain, self.rows_per_block
        rows = product(chain.shape[:2]).evaluate(self.symbols)
        return {
            chain.values.index(call.values[position]): size // count * rows
            for call, stage in zip(chain.stages, self.stages, strict=True)
            for position, size in stage.written.items()
            if call.values[position] in chain.values and not chain.parts
        }

    @property
    def thread_bytes(self) -> int:
        """A thread's scratch buffers, and then the workspace that its stages take turns in."""
        launches = ((stage.binary.launch, stage.sizes) for stage in self.stages)
        most = max((own.workspace_bytes + own.thread_bytes).evaluate(at) for own, at in launches)
        return padded(self._places()[-1] + most, CACHE_LINE)

    def _places(self) -> list[int]:
        sizes = _scratch_bytes(self.chain, self.symbols).values()
        return list(itertools.accumulate((padded(n, CACHE_LINE) for n in sizes), initial=0))

    def fixed_arguments(self, entries: Sequence[int]) -> bytes:
        """`entries` are the addresses of the stages' code."""
        chain, table = self.chain, list[int]()
        for entry, call, stage in zip(entries, chain.stages, self.stages, strict=True):
            words = list(self._words(call, stage))
            table += [entry, len(words), *itertools.chain(*words)]
        table.append(chain.parts)
        shape, counts = (
            evaluated((*chain.shape, *chain.band), self.symbols),
            (len(self.stages), len(chain.values), len(table)),
        )
        header = ChainHeader._make((*shape, self.rows_per_block, self.thread_bytes, *counts))
        return struct.pack(f"<{len(header) + len(table)}q", *header, *table)

    def _words(self, call: Call, stage: Request) -> Iterator[Word]:
        """A kernel's arguments, after the number of its threads."""
        chain, (*places, workspace) = self.chain, self._places()
        moving = dict(zip(chain.symbols, range(ChainBase.BATCH, len(ChainBase)), strict=True))
        scratch = dict(zip((buffer.value for buffer in chain.scratch), places, strict=True))
        yield ChainBase.ZERO, 1
        for number, size in itertools.zip_longest(call.symbols, stage.sizes):
            yield (moving[number], 0) if number in moving else (ChainBase.ZERO, size)
        for value in call.values:
            if value in scratch:
                yield ChainBase.SCRATCH, scratch[value]
            else:
                yield len(ChainBase) + chain.values.index(value), 0
        yield from [(ChainBase.SCRATCH, workspace), (ChainBase.ZERO, 0)]


def _scratch_bytes(chain: Chain, symbols: Sequence[int]) -> dict[int, int]:
    return {b.value: product(b.shape).evaluate(symbols) * size_of(b.dtype) for b in chain.scratch}
