"""The `dibs` command: parse, ask the server, print."""

import gc

# A command's objects mostly come from its imports, and stay. Looking for garbage among them would
# add a tenth to its time, and must be put off here, before click is imported.
gc.set_threshold(30_000)
