"""Makes up two weeks of jobs for the lab of lab-cluster.yaml.

python examples/make_lab_trace.py > examples/lab-trace.csv
"""

import random
from datetime import UTC, datetime, timedelta

MONDAY = datetime(2026, 3, 2, tzinfo=UTC)
# Jobs on a working day, their GPU counts, their median hours, and the days before a deadline.
TEAMS = {
    "vision": (16, [1, 1, 1, 2, 2, 4], 2.0, range(2, 5)),
    "speech": (12, [1, 1, 2, 4], 1.5, range(8, 11)),
    "language": (4, [4, 8, 8, 16], 3.0, range(9, 11)),
    "students": (20, [1, 1, 1, 2], 0.7, range(6, 8)),
}

chance = random.Random(1)
jobs = []
for team, (daily, sizes, hours, rush) in TEAMS.items():
    for day in range(14):
        count = daily * 3 if day in rush else daily if day % 7 < 5 else daily // 4
        for _ in range(count):
            submitted = MONDAY + timedelta(days=day, hours=chance.triangular(8, 23, 14))
            seconds = round(chance.lognormvariate(0, 0.9) * hours * 3600)
            jobs.append((submitted, seconds, chance.choice(sizes), team))

print("submit_time,duration,gpus,queue")
for submitted, seconds, gpus, team in sorted(jobs):
    print(f"{submitted:%Y-%m-%d %H:%M:%S},{seconds},{gpus},{team}")
