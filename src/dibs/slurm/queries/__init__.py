"""The commands that ask about jobs and nodes, or change them: all but those that submit."""
