"""What a server may assume after a failover, or after a restore from a copy."""

# Keys of the database's `meta` table.
RESTORED = "restored"  # set while the database is a copy whose jobs are yet to be held
RESTORE_ID = "restore_id"  # of the last restore; Pods are labelled with it from then on
FILE_IDENTITY = "identity"  # tells a SQLite file, and its home's progress mark, from copies
PROGRESS = "progress"  # the number of commits that have changed a job
SUCCESSORS = "successors"  # the waiting jobs that a keeper may start: each one's handle, by id

# The kind of the records that say, by job, why dibs has held it.
HOLD_RECORD = "restore_hold"

RESTORED_CAUSE = "the database was restored from a copy, so it may have run since"
CLEARED_CAUSE = "the record of its attempt was cleared away, so it may have run to its end"
NO_JOURNAL_CAUSE = "it was next in line when the server stopped, and the journal of starts has gone"


# A server acts as the active one for at most this long after it last heard from its database.
# That is less than PostgreSQL waits for a silent session, and more than lies between two pings.
ACTIVE_LEASE_SECONDS = 3.0
