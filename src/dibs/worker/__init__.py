"""The agent that joins a machine to a server. Its jobs have keepers, as the server's do."""
