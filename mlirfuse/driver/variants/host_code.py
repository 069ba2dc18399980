"""Writes a host program as a Python function, so that a call pays for no interpretation."""

from collections.abc import Mapping, Sequence

from mlirfuse.ir.views.host import Allocation, Call, HostProgram


def host_source(
    name: str,
    program: HostProgram,
    size_count: int,
    scalars: Mapping[int, str],
    *,
    integers: Sequence[int],
    check_alignment: bool,
    name_launches: bool,
) -> str:
    """The function takes the sizes and then the arguments. `scalars` reads each by-value one.

    `bindings` maps the sizes to all that depends on them: the looks to accept in each tensor,
    shapes and strides to allocate, and launches. `bind` adds an entry, which is empty if the
    kernels cannot run. Nor can they if one of the Python `integers` does not fit an i64.
    """
    sizes = [f"s{number}" for number in range(size_count)]
    arguments = [f"v{number}" for number in range(program.argument_count)]
    tensors = [number for number in range(program.argument_count) if number not in scalars]
    signature = ", ".join(sizes + arguments)
    bound = [f"guards{number}" for number in tensors]
    body = []
    for number in integers:
        body += [f"if not -2**63 <= v{number} < 2**63:", f"    return run_eagerly({signature})"]
    body += [f"p{number} = v{number}.data_ptr()" for number in tensors]
    body.append(f"key = {_tuple(sizes)}")
    if check_alignment and tensors:
        body.append(f"if ({' | '.join(f'p{number}' for number in tensors)}) & 15:")
        body.append(f"    key += {_tuple([f'p{number} & 15 != 0' for number in tensors])}")
    unpack = len(body)
    if tensors:
        odd = (f"(v{n}.stride(), v{n}.dtype, v{n}.numel()) not in guards{n}" for n in tensors)
        body += [f"if {' or '.join(odd)}:", f"    return with_expected_layouts(bound, {signature})"]
    last_use = {
        v: n for n, step in enumerate(program.steps) if isinstance(step, Call) for v in step.values
    }
    for position, step in enumerate(program.steps):
        if isinstance(step, Allocation):
            n = step.value
            bound += [f"shape{n}", f"strides{n}"]
            if step.reuses is None:
                body += [
                    f"v{n} = allocate(shape{n}, strides{n}, dtype{n})",
                    f"p{n} = v{n}.data_ptr()",
                ]
            else:
                body.append(f"v{n} = reinterpreted(v{step.reuses}, shape{n}, strides{n}, 0)")
            continue
        bound.append(f"launch{position}")
        values = [scalars[n].format(f"v{n}") if n in scalars else f"p{n}" for n in step.values]
        body.append(f"if launch{position}({', '.join(values)}):  # {step.kernel}")
        body.append(f"    return bad_index({signature})")
        dead = [n for n in step.values if last_use[n] == position and n >= program.argument_count]
        body += [f"del v{n}" for n in dead if n not in program.results]
    naming = [
        f"    launch{position} = named(launch{position}, {step.kernel!r})"
        for position, step in enumerate(program.steps)
        if name_launches and isinstance(step, Call)
    ]
    body[unpack:unpack] = [
        "bound = bindings.get(key) or bind(key)",
        "if not bound:",
        f"    return run_eagerly({signature})",
        f"{_tuple(bound)} = bound",
        *(["if profiler._is_profiler_enabled:", *naming] if naming else []),
    ]
    body.append(f"return {_tuple([f'v{number}' for number in program.results])}")
    return f"def {name}({signature}):\n" + "".join(f"    {line}\n" for line in body)


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
