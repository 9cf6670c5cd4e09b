import pytest

from distlm.errors import UserError
from distlm.runtime import ray_patches


@pytest.mark.parametrize(
    "target",
    [
        "ray._private.services.ConsolePopen",
        "ray._private.node.Node.start_monitor",
        "ray._private.node.Node.start_log_monitor",
        "ray._private.utils.get_dashboard_dependency_error",
        "ray._private.worker.listen_error_messages",
    ],
)
def test_a_patch_whose_target_has_gone_says_so(target, monkeypatch):
    monkeypatch.delattr(target)
    with pytest.raises(UserError, match=target), ray_patches.lean_start({}, []):
        pass


def test_the_job_client_says_so_too(monkeypatch):
    monkeypatch.delattr("ray.dashboard.modules.dashboard_sdk.SubmissionClient._do_request")
    with pytest.raises(UserError, match="_do_request"):
        ray_patches.job_client("http://127.0.0.1:9", 1, 1)
