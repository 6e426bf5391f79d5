"""What a database says of having been restored from a copy."""

# The key, in `meta`, of the note that it is a copy whose jobs are yet to be held.
RESTORED = "restored"
# The key, in `meta`, of the id of its last restore, with which it labels its Pods from then on.
RESTORE_ID = "restore_id"
# The key, in `meta`, of what tells a SQLite file and its home's progress mark from copies of them.
FILE_IDENTITY = "identity"
# The key, in `meta`, of the number of commits that have changed a job.
PROGRESS = "progress"
# The kind of the records that say, by job, why dibs has held it.
HOLD_RECORD = "restore_hold"

RESTORED_CAUSE = "the database was restored from a copy, so it may have run since"
CLEARED_CAUSE = "the record of its attempt was cleared away, so it may have run to its end"
