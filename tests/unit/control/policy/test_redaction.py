"""What `job_visibility` hides stays hidden."""

from dibs.control.jobs import actions
from dibs.control.policy.redaction import Redactor
from tests.support.rig import Rig


def test_a_deleted_job_stays_someone_elses(tmp_path):
    rig = Rig(tmp_path, job_visibility="own")
    ada, cy = rig.add_user("ada"), rig.add_user("cy")
    group, (first, _) = rig.sweep(cy, array="0-1")
    rig.end(first)
    rig.run(actions.purge, [rig.job(first)], caller=cy)
    told = f"evicted for job {first} of cy: it follows {group}"
    hidden = "evicted for someone else's job: it follows someone else's sweep"
    assert Redactor(rig.state, ada).text(told) == hidden
    assert Redactor(rig.state, cy).text(told) == told
