"""The package's version, where the build and run records both read it."""

VERSION = "0.1.0"
