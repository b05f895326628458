"""A model of the user's own: building it, finding out what it is, and fitting it to a task."""
