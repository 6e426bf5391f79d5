"""What people use beyond plain jobs. Each module has one feature's load, and judges its promises.

A seed has only a few of them, so that each meets the faults often and seeds stay short.
"""

from tests.simulation.features.bookings import Bookings
from tests.simulation.features.deletions import Deletions
from tests.simulation.features.gpu_faults import GpuFaults
from tests.simulation.features.group_edits import GroupEdits
from tests.simulation.features.hand_overs import HandOvers
from tests.simulation.features.idle_jobs import IdleJobs
from tests.simulation.features.nodes import ChosenNodes
from tests.simulation.features.notices import Notices
from tests.simulation.features.results import Results
from tests.simulation.features.slices import Slices
from tests.simulation.features.trees import Trees
from tests.simulation.features.turns import Turns
from tests.simulation.features.warn_signals import WarnSignals

FEATURES = (
    Bookings,
    ChosenNodes,
    Deletions,
    GpuFaults,
    GroupEdits,
    HandOvers,
    IdleJobs,
    Notices,
    Results,
    Slices,
    Trees,
    Turns,
    WarnSignals,
)
