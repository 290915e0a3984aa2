import attrs
import pytest

import trainctl
from aws.rig import manifests, node_tests, planned, pod_specs
from trainctl import UsageError
from trainctl_aws_trn import trainctl_validate

HEALTH = "sagemaker.amazonaws.com/node-health-status"
DEEP = "sagemaker.amazonaws.com/deep-health-check-status"
RESUME = "sagemaker.amazonaws.com/enable-job-auto-resume"


def test_on_hyperpod_a_pytorchjob_takes_healthy_nodes_and_resumes():
    objects = manifests(planned(options={"hyperpod": True}, requeues=5))
    (job,) = [item for item in objects if item["kind"] == "PyTorchJob"]
    assert job["metadata"]["annotations"][RESUME] == "true"
    assert job["metadata"]["annotations"]["sagemaker.amazonaws.com/job-max-retry-count"] == "5"
    replicas = job["spec"]["pytorchReplicaSpecs"].values()
    assert {replica["restartPolicy"] for replica in replicas} == {"OnFailure"}
    required, preferred = node_tests(pod_specs(job)[0])
    assert (required[HEALTH], preferred) == (["Schedulable"], {DEEP: ["Passed"]})


def test_asking_for_hyperpod_on_plain_eks_draws_a_warning():
    plan = planned(options={"hyperpod": True})
    site = attrs.evolve(plan.site, facts={"node_labels": {"kubernetes.io/os": "linux"}})
    (problem,) = trainctl_validate(attrs.evolve(plan, site=site))
    assert (problem.level, "may stay Pending" in problem.message) == ("warning", True)


def test_the_deep_health_check_can_be_required():
    plan = planned(options={"deep_health_check": "required"})
    required, preferred = node_tests(pod_specs(manifests(plan))[0])
    assert (required[HEALTH], required[DEEP], preferred) == (["Schedulable"], ["Passed"], {})


@pytest.mark.parametrize(
    ("options", "requeues"), [({"auto_resume": False}, 3), ({"scheduler": "jobset"}, 3), ({}, 0)]
)
def test_health_labels_come_without_auto_resume_where_that_is_off(options, requeues):
    text = trainctl.render(planned(options={"hyperpod": True, **options}, requeues=requeues))
    assert HEALTH in text
    assert RESUME not in text


@pytest.mark.parametrize(
    ("options", "always", "if_detected"),
    [
        ({}, (), (("/opt/sagemaker_cluster", "--auto-resume=1"),)),
        ({"auto_resume": True}, ("--auto-resume=1",), ()),
        ({"hyperpod": True}, ("--auto-resume=1",), ()),
        ({"hyperpod": True, "auto_resume": False}, (), ()),
        ({"hyperpod": False}, (), ()),
    ],
)
def test_srun_resumes_only_when_asked_or_detected(options, always, if_detected):
    plan = planned(options={"scheduler": "slurm", **options})
    assert sum((piece.srun_args for piece in plan.pieces), ()) == always
    assert sum((piece.srun_args_if_exists for piece in plan.pieces), ()) == if_detected
    assert ("--auto-resume=1" in trainctl.render(plan)) == bool(always or if_detected)


@pytest.mark.parametrize(
    ("options", "requeues", "message"),
    [
        ({"scheduler": "trainjob"}, 3, "only pytorchjob and slurm"),
        ({"hyperpod": False}, 3, "need HyperPod"),
        ({}, 0, "`requeues`, which is 0"),
    ],
)
def test_auto_resume_that_could_not_happen_is_refused(options, requeues, message):
    with pytest.raises(UsageError, match=message):
        planned(options={"auto_resume": True, **options}, requeues=requeues)


@pytest.mark.parametrize(("namespace", "warnings"), [("research", 1), ("hyperpod-ns-team", 0)])
def test_auto_resume_warns_outside_the_documented_namespaces(namespace, warnings):
    plan = planned(options={"auto_resume": True, "namespace": namespace})
    assert sum("auto-resume" in warning for warning in plan.warnings) == warnings
