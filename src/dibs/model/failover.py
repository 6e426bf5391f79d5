"""What a server that takes over may assume of the one before it."""

# A server acts as the active one for at most this long after it last heard from its database.
# That is less than PostgreSQL waits for a silent session, and more than lies between two pings.
ACTIVE_LEASE_SECONDS = 3.0
