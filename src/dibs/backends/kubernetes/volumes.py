"""Finds the folders in which what a job writes outlasts its Pod."""

from dibs.backends.kubernetes import names
from dibs.backends.kubernetes.options import ClusterOptions

# These kinds end with the Pod, or cannot be written. A volume with no source is an emptyDir.
_EPHEMERAL = frozenset(
    {"emptyDir", "ephemeral", "configMap", "secret", "downwardAPI", "projected", "image", "gitRepo"}
)


def lasting_paths(options: ClusterOptions) -> tuple[str, ...]:
    """Returns the writable mounts of `--volumes`, and those of the template's lasting volumes."""
    spec = options.pod_template.spec
    lasting = {
        volume["name"]
        for volume in spec.get("volumes", ())
        for kind, source in volume.items()
        if kind != "name" and kind not in _EPHEMERAL and not source.get("readOnly")
    }
    mounts = {
        mount["mountPath"]: mount["name"] in lasting and not mount.get("readOnly")
        for container in spec.get("containers", ())
        if container["name"] == names.CONTAINER
        for mount in container.get("volumeMounts", ())
    }
    mounts |= {volume.path: not volume.read_only for volume in options.volumes}
    return tuple(path for path, lasts in mounts.items() if lasts)
