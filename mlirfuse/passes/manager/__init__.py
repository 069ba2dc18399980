"""Pipelines that mix our passes with upstream's."""
