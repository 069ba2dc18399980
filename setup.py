"""Lists the packages: pyproject.toml can discover them or name them, but not both."""

from setuptools import find_namespace_packages, setup

# pyproject.toml maps these two to the top-level folders of their names.
RESOURCES = ["mlirfuse.dialects", "mlirfuse.pipelines"]

setup(packages=[*find_namespace_packages(include=["mlirfuse", "mlirfuse.*"]), *RESOURCES])
