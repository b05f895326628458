"""Graphs that go from a user's input to the answer, and the formats that they are written in."""
