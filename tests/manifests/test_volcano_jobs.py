import re
import subprocess

import pytest

from gangd_schemas.events import LabelTest, Neighbours, Policy, Role, Toleration, Topology
from tests.manifests.files import SAMPLES, events_in, job, manifest, refusal, task
from tests.support.lab import Lab

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def on(event, action, **fields):
    return {"event": event, "action": action, **fields}


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def priority_class(name, value, **fields):
    return {"kind": "PriorityClass", "metadata": {"name": name}, "value": value, **fields}


def test_the_sample_is_translated_field_by_field():
    _, event = events_in(SAMPLES / "volcano.yaml")
    assert (event.name, event.queue, event.min_available) == ("transcribe", "speech", 3)
    assert (event.max_retries, event.preemptible) == (1, False)
    assert event.volcano_plugins == ("env", "svc")
    assert event.policies == (Policy("RestartJob", "PodEvicted"),)
    image = "example.org/speech:1.10"
    assert event.tasks == (
        Role(
            "head",
            image=image,
            args=("--shards", "2"),
            policies=(Policy("CompleteJob", "TaskCompleted"),),
            on_failure="Continue",
        ),
        Role(
            "decoder",
            2,
            {"cpu": "1500m", "memory": "4Gi", "gpu": 1},
            node_selector={"disk": "ssd"},
            tolerations=(Toleration("reserved"),),
            image=image,
            env={"BEAM": "8"},
            on_failure="RestartPod",
        ),
    )


def test_containers_add_up_and_limits_stand_in_for_absent_requests(translate):
    containers = [
        {"image": "app", "resources": {"requests": {"cpu": "500m"}, "limits": {"cpu": 4}}},
        {"image": "sidecar", "resources": {"limits": {"cpu": 1, "nvidia.com/gpu": 2}}},
    ]
    [event], notices = translate(job(task(pod={"containers": containers})))
    assert (event.tasks[0].requests, event.tasks[0].image) == ({"cpu": 1.5, "gpu": 2}, "app")
    assert "only the first container runs" in notices
    assert "containers[0].resources.limits.cpu (a task gets what it requests, 500m)" in notices


@pytest.mark.parametrize(
    ("given", "own", "minimum", "minimums"),
    [
        (None, (None, None), 6, [None, None]),
        (None, (None, 1), 3, [2, 1]),
        (4, (None, 1), 4, [2, 1]),
        (3, (None, None), 3, [None, None]),
        (2, (2, 4), 2, [None, None]),
    ],
)
def test_minimums_default_as_in_volcano(translate, given, own, minimum, minimums):
    tasks = task("ps", 2, minAvailable=own[0]), task("worker", 4, minAvailable=own[1])
    [event], _ = translate(job(*tasks, minAvailable=given))
    assert (event.min_available, [r.min_available for r in event.tasks]) == (minimum, minimums)


def test_policies_take_events_or_exit_codes(translate):
    policies = [
        {"events": ["PodFailed", "PodEvicted"], "action": "RestartJob"},
        {"events": "TaskCompleted", "action": "CompleteJob"},
        {"exitCode": 137, "action": "TerminateJob"},
    ]
    [event], _ = translate(job(policies=policies, minSuccess=1, ttlSecondsAfterFinished=0))
    assert event.policies == (
        Policy("RestartJob", "PodFailed"),
        Policy("RestartJob", "PodEvicted"),
        Policy("CompleteJob", "TaskCompleted"),
        Policy("TerminateJob", exit_code=137),
    )
    assert (event.min_success, event.ttl) == (1, 0)


def test_the_pytorch_master_gets_rank_zero_and_the_host_files(translate):
    plugins = {"pytorch": ["--master=chief"]}
    [event], _ = translate(job(task("worker", 2), task("chief"), plugins=plugins))
    assert [role.role for role in event.tasks] == ["chief", "worker"]
    assert event.volcano_plugins == ("svc",)


def test_references_to_earlier_variables_are_filled_in(translate):
    container = {"env": variables(A="1", B="$(A)/$(C)", C="3"), "args": ["$(B) $$(A) $(date)"]}
    [event], _ = translate(job(task(container=container)))
    assert event.tasks[0].env["B"] == "1/$(C)"
    assert event.tasks[0].args == ("1/$(C) $(A) $(date)",)


def test_references_to_a_tasks_rank_are_filled_in_when_it_starts(translate):
    container = {"command": ["printf", "%s|"], "args": ["--rank=$(RANK)", "", "it's $HOME; *"]}
    [event], _ = translate(job(task(container=container)))
    output = subprocess.check_output(event.tasks[0].command, env={"RANK": "3"}, text=True)
    assert output == "--rank=3||it's $HOME; *|"


def test_placement_rules_carry_over(translate):
    test = {"key": "zone", "operator": "NotIn", "values": ["a"]}
    near = {"labelSelector": {"matchLabels": {"volcano.sh/task-spec": "ps"}}, "topologyKey": "rack"}
    pod = {
        "nodeName": "n1",
        "schedulingGates": [{"name": "example.org/data"}],
        "tolerations": [{"operator": "Exists"}, {"key": "k", "value": "v", "effect": "NoExecute"}],
        "affinity": {
            "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [test]}]}},
            "podAffinity": {REQUIRED: [near]},
        },
    }
    topology = {"mode": "soft", "highestTierAllowed": 2}
    [event], _ = translate(job(task("ps"), task(pod=pod), networkTopology=topology))
    ps, worker = event.tasks
    assert worker.node_selector == {"kubernetes.io/hostname": "n1"}
    assert worker.gates == ("example.org.data",)
    assert worker.tolerations == (Toleration("*"), Toleration("k", "v", "NoExecute"))
    assert worker.node_affinity == ((LabelTest("zone", "NotIn", ("a",)),),)
    assert worker.affinity == (Neighbours({"volcano.sh/task-spec": "ps"}, "rack"),)
    assert ps.labels["volcano.sh/task-spec"] == "ps"
    assert event.topology == Topology("site", required=False)


def test_tasks_that_share_an_aliased_template_keep_their_own_labels(translate):
    first = task("a", metadata={"labels": {"app": "x"}})
    [event], _ = translate(job(first, first | {"name": "b"}))
    assert [role.labels["volcano.sh/task-spec"] for role in event.tasks] == ["a", "b"]


def test_one_task_that_may_not_be_evicted_spares_the_job(translate):
    def marked(name, value):
        return task(name, metadata={"annotations": {"volcano.sh/preemptable": value}})

    cooldown = {"annotations": {"volcano.sh/cooldown-time": "600s"}}
    [event], notices = translate(job(marked("a", "false"), marked("b", "true"), metadata=cooldown))
    assert (event.preemptible, event.cooldown) == (False, "600s")
    assert "volcano.sh/preemptable differs among the tasks" in notices


def test_a_priority_class_counts_wherever_it_stands_in_the_command(translate):
    events, notices = translate(
        job(name="a", priorityClassName="high"),
        job(name="b"),
        priority_class("high", 100),
        priority_class("usual", 5, globalDefault=True),
    )
    assert ([event.priority for event in events], notices) == ([100, 5], "")


def test_a_generated_name_is_new_each_time(translate):
    nameless = job(name=None, metadata={"generateName": "run-"})
    (first, second), _ = translate(nameless, nameless)
    assert re.fullmatch("run-[0-9a-f]{6}", first.name)
    assert first.name != second.name


def with_container(**container):
    return job(task(container=container))


NOTICES = {
    "the ssh plugin": job(plugins={"ssh": None}),
    "the arguments of the svc plugin": job(plugins={"svc": ["--disable-network-policy"]}),
    "pytorch --wait-master-enabled": job(plugins={"pytorch": ["--wait-master-enabled=true"]}),
    "spec.volumes": job(volumes=[{"mountPath": "/data"}]),
    "spec.minAvailible (did you mean 'minAvailable'?)": job(minAvailible=1),
    "metadata.namespace": job(metadata={"namespace": "team"}),
    "metadata.annotations.volcano.sh/other": job(metadata={"annotations": {"volcano.sh/other": 1}}),
    "priorityClassName 'high' is unknown": job(priorityClassName="high"),
    "spec.policies[0].timeout": job(policies=[on("PodEvicted", "RestartJob", timeout="10m")]),
    "spec.policies[0] (PodPending)": job(policies=[on("PodPending", "AbortJob")]),
    "spec.policies[0] (RestartPartition)": job(policies=[on("PodFailed", "RestartPartition")]),
    "spec.tasks[0].maxRetry": job(task(maxRetry=9)),
    "template.spec.imagePullSecrets": job(task(pod={"imagePullSecrets": [{"name": "s"}]})),
    "template.spec.initContainers": job(task(pod={"initContainers": [{"image": "i"}]})),
    "Always is taken to mean OnFailure": job(task(pod={"restartPolicy": "Always"})),
    "containers[0].ports": with_container(ports=[{"containerPort": 22}]),
    "containers[0].imagePullPolicy": with_container(imagePullPolicy="Always"),
    "env[0].valueFrom": with_container(env=[{"name": "A", "valueFrom": {"fieldRef": {}}}]),
    "env[0] (its name is not": with_container(env=variables(**{"a.b": "c"})),
    "$(RANK) in spec.tasks[0]": with_container(args=["$(RANK)"]),
    "requests.ephemeral-storage": with_container(resources={"requests": {"ephemeral-storage": 1}}),
    "spec.minResources": manifest("PodGroup", "g", minResources={"cpu": 1}),
}


@pytest.mark.parametrize("named", NOTICES)
def test_what_cannot_be_honoured_is_named_and_the_job_still_loads(translate, named):
    events, notices = translate(NOTICES[named])
    assert len(events) == 1
    [notice] = notices.splitlines()
    assert named in notice


def test_an_export_from_kubectl_loads_without_noise(translate):
    kept = {"uid": "u", "namespace": "default", "labels": {"team": "a"}}
    kept["annotations"] = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    exported = job(metadata=kept, volumes=[]) | {"status": {"state": {"phase": "Running"}}}
    assert translate({"kind": "List", "items": [exported]}) == translate(job())


def test_objects_that_hold_no_work_are_skipped_with_a_notice(translate):
    secret = {"apiVersion": "v1", "kind": "Secret", "type": "Opaque"}
    events, notices = translate(secret, job())
    assert (len(events), "Secret: not honoured" in notices) == (1, True)
    assert "no event, Job, Queue or PodGroup to send" in refusal(translate, secret)


GROWING = variables(V0="x" * 100, **{f"V{n + 1}": f"$(V{n})" * 10 for n in range(20)})
REFUSED = {
    "spec.minAvailable: 5 is above the job's 4 replicas": job(task(replicas=4), minAvailable=5),
    "spec.tasks[0].minAvailable: 2 is above the task's 1": job(task(minAvailable=2)),
    "spec.tasks[1].name: 'worker' is repeated": job(task(), task()),
    "spec.tasks[0].replicas: expected int >= 0 (-1 was given)": job(task(replicas=-1)),
    "spec.tasks: is missing": manifest("Job", "j"),
    "containers: is missing": job({"name": "a"}),
    "PodFailed is repeated": job(policies=[on("PodFailed", "AbortJob")] * 2),
    "* cannot stand beside": job(policies=[on("*", "AbortJob"), on("PodFailed", "RestartJob")]),
    "either an event or an exitCode": job(policies=[on("PodFailed", "AbortJob", exitCode=1)]),
    "0 is a success": job(policies=[{"exitCode": 0, "action": "AbortJob"}]),
    "unknown 'PodFaild'; did you mean 'PodFailed'?": job(policies=[on("PodFaild", "AbortJob")]),
    "restartPolicy: unknown 'Nevr'": job(task(pod={"restartPolicy": "Nevr"})),
    "limits.memory: '4GB' is not a quantity": with_container(
        resources={"limits": {"memory": "4GB"}}
    ),
    "expand to more than an event can hold": with_container(env=GROWING),
    "dependency cycle": job(
        task("a", dependsOn={"name": ["b"]}), task("b", dependsOn={"name": "a"})
    ),
    "impossible, because the gang minimum of 2": job(task("a"), task(dependsOn={"name": ["a"]})),
    "'Job' of 'batch/v1' is not Volcano's": job() | {"apiVersion": "batch/v1"},
    "'Deployment' of 'apps/v1' is not": {"apiVersion": "apps/v1", "kind": "Deployment"},
    "file.yaml: value: is missing": priority_class("high", None),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_volcano_refuses_is_refused_with_the_offending_value(translate, cause):
    assert cause in refusal(translate, REFUSED[cause])


@pytest.fixture
def run(translate):
    def start(document):
        lab = Lab()
        lab.node("n1", cpu=8)
        lab.engine.accept(translate(document)[0][0], "admin", 0)
        lab.settle()
        return lab

    return start


def test_a_launcher_starts_after_its_workers_and_its_end_completes_the_job(run):
    policies = [on("TaskCompleted", "CompleteJob")]
    launcher = task("launcher", dependsOn={"name": ["worker"]}, policies=policies)
    lab = run(job(launcher, task("worker", 2), minAvailable=2))
    bound = [[bind.task for bind in r.binds] for r in lab.log if r.type == "job.bound"]
    assert bound == [["worker-0", "worker-1"], ["launcher-0"]]
    lab.finish("j", "launcher-0")
    assert lab.status("j") == "Completed/Completed"


def test_a_max_retry_of_three_allows_two_reruns(run):
    lab = run(job(policies=[on("PodFailed", "RestartJob")]))
    while lab.running("j"):
        lab.finish("j", exit_code=1)
        lab.wait(60)
    assert (lab.bind_order(), lab.status("j")) == (["j"] * 3, "Failed/TaskFailed")


def test_a_pod_group_waits_for_its_members(run):
    lab = run(manifest("PodGroup", "g", minMember=3, minTaskMember={"ps": 1}))
    lab.send("tasks.added", job="g", tasks=[{"role": "worker", "replicas": 3}])
    assert lab.status("g") == "Pending/NotEnoughTasks"
    lab.send("tasks.added", job="g", tasks=[{"role": "ps"}])
    assert lab.running("g") == 4
