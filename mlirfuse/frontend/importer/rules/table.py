"""Every operator's route in one table: torch-mlir's lowering, unless a rule of ours applies."""

from dataclasses import replace
from typing import Any

from mlirfuse.frontend.importer.rules import (
    arithmetic,
    checks,
    creation,
    division,
    functions,
    gathers,
    products,
    ranks,
    reductions,
    scatters,
    searches,
    special,
    stock,
    views,
)
from mlirfuse.frontend.importer.rules.base import Rule
from mlirfuse.torch_private import OpOverload

_OURS = (
    arithmetic,
    checks,
    creation,
    division,
    functions,
    gathers,
    ranks,
    reductions,
    scatters,
    searches,
    special,
    views,
)
EXCEPTIONS: dict[Any, Rule] = {
    operator: rule for module in _OURS for operator, rule in module.RULES.table.items()
}


def _with_default(operator: Any, rule: Rule) -> Rule:
    if (case := rule.only) is None:
        return rule
    default = stock.RULES.table[operator]

    def build(*arguments: Any, **keywords: Any) -> Any:
        chosen = rule if case.holds(*arguments, **keywords) else default
        return chosen.build(*arguments, **keywords)

    return replace(rule, build=build)


RULES = stock.RULES.table | {op: _with_default(op, rule) for op, rule in EXCEPTIONS.items()}
# These apply only where the driver prefers our kernel to the library's.
PRODUCTS = products.RULES.table


def rule_for(operator: object) -> Rule | None:
    if not isinstance(operator, OpOverload):
        return None
    if any(argument.is_out for argument in operator._schema.arguments):
        return None
    keys = operator, operator.overloadpacket, operator._schema.name
    return next((RULES[key] for key in keys if key in RULES), PRODUCTS.get(operator))


def positional_arguments(
    operator: OpOverload, arguments: Any, keywords: Any
) -> tuple[list[Any], dict[str, Any]]:
    """Rules take by position all that the schema lets be positional."""
    arguments, keywords = list(arguments), dict(keywords)
    for parameter in operator._schema.arguments[len(arguments) :]:
        if not parameter.kwarg_only and keywords:
            arguments.append(keywords.pop(parameter.name, parameter.default_value))
    return arguments, keywords
