"""Decides which job starts, and where. No I/O, no clock, no randomness."""

from dibs.scheduler.changes import (
    Change,
    Enqueue,
    Occupy,
    Placement,
    Plan,
    Remove,
    SetNode,
    SetPaused,
    SetSettings,
    Start,
    Ticket,
)
from dibs.scheduler.core import Scheduler

__all__ = [
    "Change",
    "Enqueue",
    "Occupy",
    "Placement",
    "Plan",
    "Remove",
    "Scheduler",
    "SetNode",
    "SetPaused",
    "SetSettings",
    "Start",
    "Ticket",
]
