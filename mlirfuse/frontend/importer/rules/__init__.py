"""How each ATen operator is imported. `table.rule_for` finds an operator's rule."""
