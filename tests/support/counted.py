"""Jobs that note each of their runs, and their process ids."""

from collections import Counter

from tests.support.lab import GATED, read_pid

COUNTED = 'echo "$DIBS_JOB_ID" >> runs; echo $$ > "pid.$DIBS_JOB_ID.$DIBS_ATTEMPT"; ' + GATED


def counted(lab, gate="gate", code=0, **options):
    return lab.submit("sh", "-c", COUNTED, gate, code, **options)


def main_pid(lab, job_id, attempt=1):
    return read_pid(lab.work / f"pid.{job_id}.{attempt}")


def runs(lab):
    return Counter((lab.work / "runs").read_text().split())
