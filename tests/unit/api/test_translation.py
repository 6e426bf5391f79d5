from msgspec import structs, to_builtins

from dibs.api.compat.translation import QueueSubmitted, narrow, queue_entry
from dibs.api.views.jobs import JobView, RequestView
from dibs.api.views.submissions import SubmitReply


def with_a_new_field(native, **values):
    class Newer(native, kw_only=True):
        novel: int = 1

    return Newer(**dict.fromkeys(native.__struct_fields__) | values)


def test_a_new_field_of_a_native_job_stays_out_of_simpletuners():
    view = with_a_new_field(JobView, job_id="a3f9", request=with_a_new_field(RequestView, gpus=2))
    entry = to_builtins(queue_entry(view, status="queued"))
    assert (entry["job_id"], entry["status"], entry["request"]["gpus"]) == ("a3f9", "queued", 2)
    assert "novel" not in {*entry, *entry["request"]}


def test_a_new_field_of_a_native_submit_reply_stays_out_of_simpletuners():
    reply = structs.asdict(narrow(with_a_new_field(SubmitReply, count=3), QueueSubmitted))
    assert (reply["count"], "novel" in reply) == (3, False)
