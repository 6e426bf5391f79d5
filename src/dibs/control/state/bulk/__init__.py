"""Changes to more jobs than one turn has time for."""
