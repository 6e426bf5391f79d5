"""Bookings, for now and for later, when their cards are set aside."""

from dibs.model.submission import Submission
from tests.simulation.features.feature import Feature
from tests.simulation.windows import BOOKING_OVERRUN_SECONDS

_LONGEST = 4  # seconds


class Bookings(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._set_aside = {}  # as stored, by job

    def errands(self):
        return [(self._book, 0.3)] * self._chance.randint(1, 2)

    def committed(self, before, added):
        earlier, self._set_aside = self._set_aside, self._judge.records("set_aside")
        wall = self._world.server.wall()
        for replica in added:
            if booked := earlier.get(replica.job.id):
                self._check_start(replica, before[replica.job.id], booked, wall)
            for booked in self._set_aside.values():
                self._check_clear_of(replica, booked, wall)
        for booked in self._set_aside.values():
            if booked["starts"] < wall < booked["ends"] and "trouble" not in booked:
                self._check_due(booked)

    def check_attempt(self, job, attempt, runs):
        if job.asked("booking") and (attempt.number > 1 or attempt.outcome == "evicted"):
            self._fail(f"the booking {job.id} was evicted, or started again")

    def _check_start(self, replica, as_it_was, booked, wall):
        self._seen["start of a booking made ahead"] += 1
        is_edited = as_it_was.spec != replica.job.spec
        may_move = self._world.faults or self._judge.removed or self._judge.records("drain")
        if set(replica.uuids) != _cards(booked) and not (is_edited or may_move):
            self._fail(f"the booking {replica.job.id} did not get the cards that were set aside")

    def _check_clear_of(self, replica, booked, wall):
        """One with no time limit may start there, since it can be stopped."""
        limit, is_whole = replica.job.asked("time_limit"), "amount" not in booked
        is_on_cards = is_whole and _cards(booked).intersection(replica.uuids)
        ends = (
            wall + (limit or 0) - (BOOKING_OVERRUN_SECONDS if replica.job.asked("booking") else 0)
        )
        if is_on_cards and wall < booked["ends"] and ends > booked["starts"]:
            self._fail(f"{replica.job.id} was started though it runs into {booked['job_id']}")

    def _check_due(self, booked):
        """Once its time has come, a booking waits only for jobs that are about to end."""
        running = self._judge.running()
        for replica in running:
            is_in_way = "amount" not in booked and _cards(booked).intersection(replica.uuids)
            if is_in_way and not (replica.stopping or replica.job.asked("time_limit")):
                self._fail(f"{replica.job.id} keeps the cards of {booked['job_id']}, which is due")
        ending = (r for r in running if r.stopping or (r.job.asked("time_limit") or 99) <= _LONGEST)
        in_way = [*ending, *(r for r in running if _cards(booked).intersection(r.uuids))]
        if not (in_way or self._judge.may_be_cancelled):  # a cancel pauses its user's starts
            self._fail(f"the booking {booked['job_id']} is due, and was not started")

    async def _book(self):
        chance, key = self._chance, self._world.token_hex(3)
        options = {"gpus": chance.choice((1, 2, 2, 0.5)), "queue": chance.choice("ab")}
        options |= {"at": f"+{chance.choice((3, 4, 6))}s"} if chance.random() < 0.85 else {}
        booking = Submission(
            booking=True, time_limit=chance.choice((2, _LONGEST)), grace=1, **options
        )
        await self._people.submit(f"book {key} {options}", booking, key)


def _cards(booked):
    return {card["uuid"] for card in booked["cards"]}
