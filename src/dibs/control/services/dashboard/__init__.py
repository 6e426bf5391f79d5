"""The questions that only the dashboard asks."""

from dibs.control.dashboard.gpu_history import GpuHistory
from dibs.control.dashboard.listing import Listings
from dibs.control.dashboard.past import Past
from dibs.control.group_queries import GroupQueries
from dibs.control.loop import ControlLoop
from dibs.control.queries import Queries


class Dashboard:
    def __init__(self, loop: ControlLoop, queries: Queries, groups: GroupQueries) -> None:
        self.changes = loop.changes
        self.listings = Listings(loop, queries, groups)
        self.past = Past(loop, queries)
        self.gpu_history = GpuHistory(loop)
