"""A submitter is told when what a job writes would go with its Pod."""

import json

import pytest

from dibs.backends.kubernetes.options import ClusterOptions, read_volume
from dibs.backends.kubernetes.pods.pod_specs import lasting_paths
from dibs.backends.kubernetes.template import read_pod_template
from dibs.control.drafting.spec import Context, draft_submission
from dibs.model.errors import Rejected
from dibs.model.settings import Settings
from dibs.model.submission import Submission

TEMPLATE = """
spec:
  volumes:
    - {name: scratch, emptyDir: {}}
    - {name: bare}
    - {name: share, nfs: {server: files, path: /}}
    - {name: sets, persistentVolumeClaim: {claimName: sets, readOnly: true}}
  containers:
    - name: job
      volumeMounts:
        - {name: scratch, mountPath: /scratch}
        - {name: bare, mountPath: /bare}
        - {name: share, mountPath: /share}
        - {name: share, mountPath: /models, readOnly: true}
        - {name: sets, mountPath: /sets}
    - {name: helper, image: a, volumeMounts: [{name: share, mountPath: /helper}]}
"""


def warnings(lasting, config=None, **options):
    if config is None:
        options["command"] = ["true"]
    else:
        options |= {"config_name": "c", "config_files": {"config.json": json.dumps(config)}}
    context = Context(Settings(), "/", has_cluster=True, lasting_paths=lasting)
    return " ".join(draft_submission(Submission(image="a", **options), context).warnings)


def test_only_writable_mounts_of_lasting_volumes_count():
    options = ClusterOptions(
        kubeconfig=None,
        namespace="n",
        pod_timeout=1,
        volumes=(read_volume("runs:/runs"), read_volume("data:/data:ro")),
        pod_template=read_pod_template(TEMPLATE, "pod.yaml"),
    )
    assert lasting_paths(options) == ("/share", "/runs")


def test_a_command_is_told_what_is_lost_unless_it_runs_on_a_volume():
    assert "has no volume" in warnings(())
    assert "what it writes elsewhere is lost" in warnings(("/runs",))
    assert "what it writes in '/runs2' is lost" in warnings(("/runs",), cwd="/runs2")
    assert warnings(("/runs",), cwd="/runs/ada") == ""


@pytest.mark.parametrize(
    ("lasting", "folder"), [((), "out"), (("/runs",), "/out"), (("/runs",), "/runs/../out")]
)
def test_a_training_whose_weights_would_be_lost_is_refused(lasting, folder):
    with pytest.raises(Rejected, match="its weights would be lost"):
        warnings(lasting, {"output_dir": folder})
    assert "is lost" in warnings(lasting, {"output_dir": folder, "push_to_hub": True})


def test_a_training_that_saves_to_a_volume_is_not_warned():
    assert warnings(("/runs",), {"output_dir": "/runs/a"}) == ""
    assert warnings(("/runs",), {"output_dir": "a"}, cwd="/runs") == ""
    assert "elsewhere is lost" in warnings(("/runs",), {"output_dir": "a"})
