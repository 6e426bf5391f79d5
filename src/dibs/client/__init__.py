"""Reaching a server. It imports little, since start-up is most of what a user of the CLI feels."""
