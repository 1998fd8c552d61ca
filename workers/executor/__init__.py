"""Running a step on a group's ranks, within one stage or through several."""
