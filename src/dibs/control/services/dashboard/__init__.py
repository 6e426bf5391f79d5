"""The questions that only the dashboard asks."""

from dibs.control.loop.runner import ControlLoop
from dibs.control.services.dashboard.gpu_history import GpuHistory
from dibs.control.services.dashboard.job_search import Listings
from dibs.control.services.dashboard.timeline import Past
from dibs.control.services.queries import GroupQueries, Queries


class Dashboard:
    def __init__(self, loop: ControlLoop, queries: Queries, groups: GroupQueries) -> None:
        self.changes = loop.changes
        self.listings = Listings(loop, queries, groups)
        self.past = Past(loop, queries)
        self.gpu_history = GpuHistory(loop)
