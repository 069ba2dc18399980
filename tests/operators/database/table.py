"""Writes a device's page of the manual from the records of one or more runs."""

from collections import Counter, defaultdict

from operators.database.samples import DTYPES, MODES
from operators.database.verdicts import FAULTS, VERDICTS

from mlirfuse.frontend.decompositions import decompositions
from mlirfuse.frontend.importer.rules.table import EXCEPTIONS, PRODUCTS, RULES

_PAGES = {"cpu": ("the CPU", "operators.md"), "cuda": ("CUDA", "operators-cuda.md")}
_INTRODUCTION = """# Operators on {title}

How mlirfuse does on PyTorch's operator database, `op_db`. This page is generated. One command runs
every entry, dtype, mode and sample, and rewrites it:

```
python tests/operators/run.py --device {device} --jobs 16 --table docs/{file}
```

`--dtypes`, `--modes`, `--entries`, `--samples` and `--time-limit` choose less, and `--help` has the
rest. The tables say what the run behind this page covered. [numerics.md](numerics.md) has the
tolerances. An entry that only makes a view is followed by a copy, so that a kernel reads through
it. An entry whose eager run calls an operator that has no route is counted as a fallback without
being compiled.
"""


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"


def _tally(records):
    return Counter(verdict for record in records for _, verdict, *_ in record["verdicts"])


def compiles(records):
    """Whether kernels ran, with no fault, and no fallback but for empty tensors."""
    tally = _tally(records)
    return bool(tally["compiled"]) and not any(tally[v] for v in ("fallback", *FAULTS))


def _grouped(records, *keys):
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record[key] for key in keys)].append(record)
    return groups


def summary(records):
    def order(key):
        return key[0], key[1], list(MODES).index(key[2]), list(DTYPES).index(key[3])

    groups, rows = _grouped(records, "device", "torch", "mode", "dtype"), []
    for key in sorted(groups, key=order):
        group, tally = groups[key], _tally(groups[key])
        limits = {record["samples"] or "all" for record in group}
        rows.append(
            [
                f"{key[0]}, torch {key[1]}",
                *key[2:],
                " or ".join(sorted(map(str, limits))),
                len(group),
                sum(compiles([record]) for record in group),
                *(tally[verdict] for verdict in VERDICTS),
            ]
        )
    heads = ["Device", "Mode", "dtype", "Samples an entry", "Entries run", "With no fallback"]
    return _table([*heads, *VERDICTS], rows)


def _reasons(records, *verdicts):
    found = (why for r in records for _, v, why, _ in r["verdicts"] if v in verdicts)
    return sorted({part for why in found for part in why.split(", ")})


def _entry_row(name, records):
    tally = _tally(records)
    dtypes = [d for d in DTYPES if _tally(r for r in records if r["dtype"] == d)["compiled"]]
    counts = tally["compiled"], tally["fallback"] + tally["empty"], sum(tally[v] for v in FAULTS)
    return [f"`{name}`", " ".join(dtypes), *counts, ", ".join(_reasons(records, "fallback"))]


def _route(operator):
    if (rule := EXCEPTIONS.get(operator)) is None:
        return "torch-mlir's lowering"
    return f"Ours for {rule.only.name}; otherwise torch-mlir's" if rule.only else "Ours"


def routes():
    """From the importer's tables, and not from the records."""
    found = defaultdict(set)
    for operator in RULES:
        found[_route(operator)].add(str(operator).removesuffix(".default"))
    found["Ours, on the CPU, where it beats the library"] = {
        str(op.overloadpacket) for op in PRODUCTS
    }
    decomposed = {str(op.overloadpacket) for op in decompositions(eager_random=False)}
    found["Decomposed first, for some arguments or all"] = decomposed
    rows = [
        [route, ", ".join(sorted(f"`{name.removeprefix('aten.')}`" for name in names))]
        for route, names in found.items()
    ]
    return (
        "## Routes\n\nHow each ATen operator reaches a kernel. Any other runs as an ATen call.\n\n"
        + _table(["Route", "Operators"], rows)
    )


def page(records, device):
    title, file = _PAGES[device]
    entries = {name: group for (name,), group in sorted(_grouped(records, "entry").items())}
    ours = {name: group for name, group in entries.items() if _tally(group)["compiled"]}
    faults = [
        [f"`{r['entry']}`", r["device"], r["mode"], r["dtype"], number, why.replace("|", "/")[:140]]
        for r in records
        for number, verdict, why, _ in r["verdicts"]
        if verdict in FAULTS
    ]
    known = [
        [f"`{name}`", _tally(group)["expected"], why]
        for name, group in entries.items()
        for why in {w for r in group for _, v, w, _ in r["verdicts"] if v == "expected"}
    ]
    heads = ["Entry", "Compiled in", "Samples compiled", "Fallbacks", "Faults", "Left to ATen"]
    return "\n".join(
        [
            _INTRODUCTION.format(title=title, device=device, file=file),
            routes(),
            "## Modes and verdicts\n",
            _table(["Mode", "What runs"], MODES.items()),
            _table(["Verdict on a sample", "Meaning"], VERDICTS.items()),
            f"## Coverage\n\n{len(entries)} of the database's entries were run. "
            "A mode or dtype with no row was not run.\nSamples are a seeded choice. An entry has "
            '"no fallback" if kernels did all the work for each of its\nchosen samples that has '
            "elements.\n",
            summary(records),
            "## Faults\n",
            _table(["Entry", "Device", "Mode", "dtype", "Sample", "What"], faults)
            if faults
            else "None.\n",
            "## Expected differences\n",
            _table(["Entry", "Samples", "Why it misses the bound"], known) if known else "None.\n",
            "## Entries that compile\n",
            _table(heads, [_entry_row(name, group) for name, group in ours.items()]),
            "## Entries with no compiled sample\n",
            (", ".join(f"`{name}`" for name in entries if name not in ours) or "None.") + "\n",
        ]
    )
