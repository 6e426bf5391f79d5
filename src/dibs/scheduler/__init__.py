"""Decides which job starts, where, and which gives way. No I/O, no clock, no randomness.

Read `decision.py` first: it is the whole policy in outline. It works with

    backlog        the waiting jobs, in order
    books          who holds what, and whether a job fits; made of
      cluster        the room on each `machine`
      ledger         each queue's use; `division` works out what it deserves
    eviction       reclaim and preemption
    reservations   nodes that are kept for a big job, and backfill

`core.Scheduler` is the front door, and `explain` puts a wait into words.
"""
