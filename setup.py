"""For tools that still look for setup.py. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
