"""Decides which job starts, where, and which gives way. No I/O, no clock, no randomness.

Read `decision.py` first: it is the whole policy in outline. It works with

    backlog        the waiting jobs, in order within each queue
    fair_share     each user's recent use, which orders jobs of equal rank
    turns          the order between queues
    books          who holds what, and whether a job fits; made of
      cluster        the room on each `machine`
      ledger         each queue's use; `division` works out what it deserves
      entitlements   what a job that cannot be evicted must leave to other queues
    eviction       making room, from among the `victims` that reclaim or preemption allows
    reservations   nodes that are kept for a big job, and backfill; `quota_holds` keeps quota
    followers      room that is not lent while the next step of a chain is about to be ready
    draft          the plan so far, which can still be taken back
    prospects      shortcuts that turn hopeless jobs away; no policy lives there

`cloud` starts the jobs that need no room.
`core.Scheduler` is the front door, and `explain` puts a wait into words.
"""
