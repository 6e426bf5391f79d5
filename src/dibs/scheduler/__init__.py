"""Decides which jobs start, where, and which are evicted. No I/O, no clock, no randomness.

`core.Scheduler` is the entry point, and `messages` has what it is told and what it answers.
Read `decision` first: it is the whole policy in outline.

    Order      backlog, fair_share   the waiting jobs of each queue, by rank
               queue_order           which queue's job is tried next
    Fitting    fitting               where one more job fits
               allocations           what each job holds, and what quotas leave; it joins
               placement/            the choice of nodes and cards, by fragmentation and links, with
               quota/                what each queue uses, deserves and may not exceed
    Evicting   eviction/             `candidates` says who may be a victim; `victim_search` chooses
    Waiting    reservations          nodes that are kept for a large job, and backfill
               quota_reservations    quota that is kept for a starving job
               followers             room that is kept for the next step of a chain
               blackouts             maintenance windows, and cards that are booked ahead
               explain/              why a job waits, in words and numbers
    Support    state                 what lasts from one decision to the next
               upkeep                keeps nodes and waiting jobs in step with blackouts and time
               lookahead/            `copies` for trials and forecasts; the sure `succession`
               tentative_plan        this decision's starts and evictions, which can be taken back
               prefilter             quick checks that skip jobs which cannot start; no policy
               capped_queues         queues that their own capability holds back, which are skipped
               cloud                 jobs that need no node

"Room" is free GPUs and other resources. A queue "borrows" what it uses above what it deserves.
A "claimant" is a job that victims are evicted for. docs/explain/decisions.md states the policy.
"""
