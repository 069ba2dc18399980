"""Checks on each call of a graph, for what tracing assumes and Dynamo does not guard."""
