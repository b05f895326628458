"""How many unreadable examples a run puts up with."""

MAX_BROKEN_SHARE = 0.1


def most_broken(examples: int) -> int:
    """How many may be broken. A single one is too many only if there is no other."""
    return min(max(1, int(MAX_BROKEN_SHARE * examples)), examples - 1)
