use super::*;
use crate::kinds::{self, Lead};
use crate::{manifests, yaml};

pub(crate) fn settings() -> InjectSettings {
    InjectSettings {
        image: "agent:1".into(),
        architectures: vec!["amd64".into()],
        pull_policy: "Never".into(),
        pull_secrets: vec!["ours".into()],
        collector: "https://collector:7447".parse().unwrap(),
        ca: Some("PEM".into()),
        token: Token::ServiceAccount,
        sidecar: true,
        cpu: "200m".into(),
        memory: "128Mi".into(),
    }
}

fn read(text: &str) -> Value {
    yaml::read(text.as_bytes()).unwrap().remove(0)
}

/// Also checks that the operations give the same document under another implementation, and only once.
fn inject(pod: &Value, image: Option<&Entrypoint>) -> Result<Value> {
    let place = Place::new(kinds::POD, "worker", &[]);
    let Patch { operations, document } = patch(pod, &place, &settings(), image)?;
    let mut applied = pod.clone();
    json_patch::patch(&mut applied, &serde_json::from_value::<json_patch::Patch>(operations.into()).unwrap())
        .unwrap();
    assert_eq!(applied, document);
    assert!(patch(&document, &place, &settings(), image)?.operations.is_empty());
    Ok(document)
}

/// Whether all of `old` is in `new`, with its arrays' items in their order.
fn holds(new: &Value, old: &Value) -> bool {
    match old {
        Value::Null => true,
        Value::Object(old) => old.iter().all(|(key, old)| holds(&new[key], old)),
        Value::Array(old) => {
            let mut new = new.items().iter();
            old.iter().all(|old| new.any(|new| holds(new, old)))
        }
        _ => new == old,
    }
}

fn variable<'a>(container: &'a Value, name: &str) -> Option<&'a Value> {
    container["env"].items().iter().find(|variable| variable["name"] == name)
}

#[test]
fn it_only_adds_and_keeps_order_references_and_unknown_fields() {
    let pod = read(
        r#"
        metadata: {annotations: {trainmeter.dev/name: "a$(B)", trainmeter.dev/options: "--interval 2s"}}
        spec:
          fromTheFuture: {a: [1]}
          volumes: null
          initContainers: [{name: setup}]
          containers:
            - {name: proxy, command: [envoy]}
            - name: main
              alsoNew: true
              command: [train, "$(RANK)", "$$x"]
              env: [{name: TRAINMETER_ROLE, value: mine}]
              resources: {limits: {nvidia.com/gpu: 8}}
        "#,
    );
    let injected = inject(&pod, None).unwrap();
    assert!(holds(&injected, &pod));
    let (spec, main) = (&injected["spec"], &injected["spec"]["containers"][1]);
    assert_eq!(spec["containers"][0], pod["spec"]["containers"][0]);
    assert_eq!(
        main["command"],
        json!([AGENT, "run", "--name=a$$(B)", "--interval", "2s", "--", "train", "$(RANK)", "$$x"])
    );
    assert_eq!(
        main["env"].items().iter().filter(|variable| variable["name"] == "TRAINMETER_ROLE").count(),
        1
    );
    assert_eq!(
        Vec::from_iter(spec["initContainers"].items().iter().map(|own| own["name"].text())),
        ["setup", INSTALLER, "trainmeter-ship"]
    );
    assert!(variable(main, "TRAINMETER_TOKEN_FILE").is_none(), "the token stays in the sidecar");
    assert!(
        spec["volumes"]
            .items()
            .iter()
            .all(|volume| volume["projected"].is_object() || volume["emptyDir"]["sizeLimit"].is_string())
    );
    assert_eq!(injected["metadata"]["annotations"][ISTIO_BYPASS], "7447");
}

#[test]
fn a_container_without_a_command_starts_as_its_image_would() {
    let image = Entrypoint { entrypoint: vec!["sh".into(), "$(x)".into()], cmd: vec!["default".into()] };
    let command = |pod: &str| {
        inject(&read(pod), Some(&image)).unwrap()["spec"]["containers"][0]["command"].items()[3..].to_vec()
    };
    assert_eq!(command("spec: {containers: [{name: a}]}"), ["sh", "$$(x)", "default"]);
    assert_eq!(command("spec: {containers: [{name: a, command: [], args: [own]}]}"), ["sh", "$$(x)"]);
    assert_eq!(
        command(
            "{metadata: {annotations: {trainmeter.dev/entrypoint: a 'b c'}}, spec: {containers: [{name: a}]}}"
        ),
        ["a", "b c"]
    );
    assert!(inject(&read("spec: {containers: [{name: a, args: [never the command]}]}"), None).is_err());
}

#[test]
fn our_containers_keep_the_pods_class_and_its_storage_limit() {
    let ours = |spec: &str| {
        inject(&read(&format!("spec: {spec}")), None).unwrap()["spec"]["initContainers"][1].clone()
    };
    let with = |resources: &str| {
        ours(&format!("{{containers: [{{command: [a], resources: {resources}}}]}}"))["resources"].clone()
    };
    let amounts = json!({"cpu": "200m", "memory": "128Mi"});
    assert_eq!(with("{limits: {cpu: 4, memory: 1Gi}}"), json!({"requests": amounts, "limits": amounts}));
    assert_eq!(with("{requests: {cpu: 1}}")["requests"], json!({"cpu": "200m"}));
    assert_eq!(with("{limits: {nvidia.com/gpu: 1}}"), Value::Null);
    assert_eq!(with("{limits: {ephemeral-storage: 1Mi}}")["limits"], json!({"ephemeral-storage": "640Mi"}));
    assert_eq!(
        ours("{securityContext: {runAsUser: 0}, containers: [{command: [a]}]}")["securityContext"]["runAsUser"],
        USER
    );
}

#[test]
fn a_mistake_in_an_annotation_is_named() {
    for (name, value, words) in [
        ("options", "--intervall 2s", "unexpected argument '--intervall'"),
        ("options", "--interval 1ms", "could slow the job"),
        ("options", "--quiet sleep", "only flags"),
        ("options", "--quiet --", "only flags"),
        ("options", "--spool /x", "set by injection"),
        ("options", "--name 'a", "quote"),
        ("labels", "team", "KEY=VALUE"),
        ("run-id", "../x", "a run id has"),
        ("container", "other", "no such container"),
        ("sidecar", "maybe", "\"true\" or"),
        ("runid", "x", "run-id"),
    ] {
        let pod = json!({"metadata": {"annotations": {format!("trainmeter.dev/{name}"): value}}, "spec": {"containers": [{"command": ["a"]}]}});
        let error = format!("{:#}", inject(&pod, None).unwrap_err());
        assert!(error.contains(words) && error.contains(name), "{error}");
    }
}

#[test]
fn a_kubebench_job_gets_its_variables_first_and_keeps_its_own_mounts() {
    let pod = read(
        r#"
        metadata: {annotations: {trainmeter.dev/kubebench-data: imagenet}}
        spec:
          containers:
            - command: [a]
              env: [{name: LOG, value: "$(KUBEBENCH_EXP_OUTPUT_PATH)/log"}]
              volumeMounts: [{name: nfs, mountPath: /kubebench/experiments}]
        "#,
    );
    let injected = inject(&pod, None).unwrap();
    let main = &injected["spec"]["containers"][0];
    assert_eq!([&main["env"][0]["name"], &main["env"][8]["name"]], ["KUBEBENCH_EXP_ID", "LOG"]);
    let paths = main["volumeMounts"].items().iter().map(|mount| mount["mountPath"].text());
    assert_eq!(
        Vec::from_iter(paths.filter(|path| path.starts_with("/kube"))),
        ["/kubebench/experiments", "/kubebench/data"]
    );
}

/// `@` stands for a pod template.
fn job(api_version: &str, kind: &str, spec: &str) -> Value {
    let spec = spec.replace('@', "{spec: {containers: [{command: [a]}]}}");
    read(&format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: j}}, spec: {spec}}}"))
}

#[test]
fn each_kind_has_its_roles_lead_and_count() {
    let (kubeflow, indexed) =
        ("kubeflow.org/v1", "template: {spec: {completions: 4, parallelism: 4, template: @}}");
    let jobset = format!(
        "{{replicatedJobs: [{{name: launcher, template: {{spec: {{template: @}}}}}}, {{name: node, replicas: 2, {indexed}}}]}}"
    );
    let ends = "policies: [{event: TaskCompleted, action: CompleteJob}]";
    let ray = "{submitterPodTemplate: @, rayClusterSpec: {headGroupSpec: {template: @}, workerGroupSpecs: [{groupName: gpu, replicas: 3, template: @}]}}";
    let mut partial = job("batch/v1", "Job", "{suspend: true, completions: 4, template: @}");
    partial["metadata"]["annotations"] = json!({"kueue.x-k8s.io/job-min-parallelism": "2"});
    // A star marks a lead, `@` the rank that leads, `#` how many are enough, and a plus a role of several groups.
    for (job, roles, agents) in [
        (job("batch/v1", "Job", "{completions: 8, parallelism: 2, template: @}"), "worker", Some(8)),
        (job("jobset.x-k8s.io/v1alpha2", "JobSet", &jobset), "launcher* node+", Some(9)),
        (
            job(
                kubeflow,
                "MPIJob",
                "{mpiReplicaSpecs: {Launcher: {template: @}, Worker: {replicas: 2, template: @}}}",
            ),
            "launcher* worker",
            Some(3),
        ),
        (
            job(
                kubeflow,
                "PyTorchJob",
                "{pytorchReplicaSpecs: {Master: {template: @}, Worker: {replicas: 3, template: @}}}",
            ),
            "master* worker",
            Some(4),
        ),
        (
            job(
                kubeflow,
                "PyTorchJob",
                "{elasticPolicy: {}, pytorchReplicaSpecs: {Worker: {replicas: 3, template: @}}}",
            ),
            "worker#1",
            None,
        ),
        (
            job(
                kubeflow,
                "TFJob",
                "{tfReplicaSpecs: {PS: {template: @}, Worker: {replicas: 2, template: @}}}",
            ),
            "ps worker@0",
            Some(3),
        ),
        (
            job(kubeflow, "TFJob", "{tfReplicaSpecs: {Chief: {template: @}, Worker: {template: @}}}"),
            "chief* worker",
            Some(2),
        ),
        (
            job(
                "leaderworkerset.x-k8s.io/v1",
                "LeaderWorkerSet",
                "{replicas: 2, leaderWorkerTemplate: {size: 4, leaderTemplate: @, workerTemplate: @}}",
            ),
            "leader*+ worker+",
            Some(8),
        ),
        (
            job(
                "batch.volcano.sh/v1alpha1",
                "Job",
                &format!(
                    "{{tasks: [{{name: mpimaster, replicas: 1, {ends}, template: @}}, {{name: w, replicas: 2, template: @}}]}}"
                ),
            ),
            "mpimaster* w",
            Some(3),
        ),
        (job("ray.io/v1", "RayJob", ray), "head submitter* gpu", Some(5)),
        (
            job("ray.io/v1", "RayJob", &ray.replacen('{', "{submissionMode: SidecarMode, ", 1)),
            "head gpu",
            Some(4),
        ),
        (
            job(
                "jobset.x-k8s.io/v1alpha2",
                "JobSet",
                &jobset.replacen('{', "{successPolicy: {operator: Any}, ", 1),
            ),
            "launcher#1 node#4+",
            Some(9),
        ),
        (
            job(
                "batch/v1",
                "Job",
                "{completions: 8, successPolicy: {rules: [{succeededIndexes: '0'}]}, template: @}",
            ),
            "worker@0",
            Some(8),
        ),
        (
            job(
                "batch/v1",
                "Job",
                "{completions: 8, successPolicy: {rules: [{succeededCount: 6}]}, template: @}",
            ),
            "worker#6",
            Some(8),
        ),
        (partial, "worker", None),
        (
            job(kubeflow, "TFJob", "{successPolicy: AllWorkers, tfReplicaSpecs: {Worker: {template: @}}}"),
            "worker*",
            Some(1),
        ),
        (
            job(kubeflow, "JAXJob", "{jaxReplicaSpecs: {Worker: {replicas: 2, template: @}}}"),
            "worker",
            Some(2),
        ),
        (
            job(
                kubeflow,
                "PaddleJob",
                "{paddleReplicaSpecs: {Master: {template: @}, Worker: {template: @}}}",
            ),
            "master* worker",
            Some(2),
        ),
        (
            job(kubeflow, "XGBoostJob", "{xgbReplicaSpecs: {Master: {template: @}, Worker: {template: @}}}"),
            "master* worker",
            Some(2),
        ),
        (
            job(
                "leaderworkerset.x-k8s.io/v1",
                "LeaderWorkerSet",
                "{leaderWorkerTemplate: {size: 2, workerTemplate: @}}",
            ),
            "worker@0",
            Some(2),
        ),
        (
            job(
                "batch.volcano.sh/v1alpha1",
                "Job",
                "{minSuccess: 2, tasks: [{name: w, replicas: 3, template: @}]}",
            ),
            "w#2",
            Some(3),
        ),
    ] {
        let kind = kinds::of_manifest(&job).unwrap();
        let templates = kind.templates(&job);
        let places =
            Vec::from_iter(templates.iter().map(|template| Place::new(kind, &template.role, &templates)));
        let shown = places.iter().map(|place| {
            let lead = match place.lead {
                Lead::None => String::new(),
                Lead::All => "*".into(),
                Lead::Rank(rank) => format!("@{rank}"),
                Lead::Enough(count) => format!("#{count}"),
            };
            place.role.clone() + &lead + &"+".repeat(place.is_grouped.into())
        });
        assert_eq!((Vec::from_iter(shown).join(" ").as_str(), places[0].agents), (roles, agents));
    }
}

#[test]
fn a_pods_labels_tell_its_kind_before_those_of_the_job_beneath() {
    let of = |labels: &str| kinds::of_pod(&read(&format!("metadata: {{labels: {{job-name: j, {labels}}}}}")));
    let kubeflow = "training.kubeflow.org";
    for (labels, kind, role) in [
        (String::new(), "Job", "worker"),
        (
            format!("{kubeflow}/operator-name: mpi-operator, {kubeflow}/job-role: launcher"),
            "MpiJob",
            "launcher",
        ),
        (format!("{kubeflow}/operator-name: tfjob-controller, {kubeflow}/replica-type: ps"), "TfJob", "ps"),
        (
            "jobset.sigs.k8s.io/jobset-name: j, jobset.sigs.k8s.io/replicatedjob-name: node".into(),
            "JobSet",
            "node",
        ),
        ("ray.io/originated-from-crd: RayJob".into(), "RayJob", "submitter"),
    ] {
        assert_eq!((of(&labels).0.name, of(&labels).1), (kind, role.into()));
    }
}

fn in_a_file(job: Value) -> Result<Value> {
    let mut documents = [job];
    for target in manifests::targets(&documents)? {
        target.inject(&mut documents, &settings(), None)?;
    }
    Ok(documents[0].take())
}

#[test]
fn an_mpi_worker_in_a_file_gets_the_command_that_its_operator_would_give_it_and_no_sidecar() {
    let spec =
        "{mpiReplicaSpecs: {Launcher: {template: @}, Worker: {template: {spec: {containers: [{name: w}]}}}}}";
    for (version, words) in [("v2beta1", ["/usr/sbin/sshd", "-De"]), ("v1", ["sleep", "365d"])] {
        let injected = in_a_file(job(&format!("kubeflow.org/{version}"), "MPIJob", spec)).unwrap();
        let worker = &injected["spec"]["mpiReplicaSpecs"]["Worker"]["template"];
        assert_eq!(job_command(worker, kinds::MPI_JOB, None).unwrap()[3..], words);
        assert_eq!(worker["spec"]["initContainers"].items().len(), 1);
    }
}

#[test]
fn a_job_whose_plugin_writes_its_commands_is_left_to_the_webhook() {
    let job =
        job("batch.volcano.sh/v1alpha1", "Job", "{plugins: {ray: []}, tasks: [{name: head, template: @}]}");
    assert!(in_a_file(job).unwrap_err().to_string().contains("only the webhook"));
}

#[test]
fn templates_are_found_in_any_object_if_they_have_the_label_or_gpus() {
    let pod = |label: &str, resources: &str| {
        format!(
            "{{metadata: {{labels: {{{label}}}}}, spec: {{containers: [{{image: i, command: [a], resources: {{{resources}}}}}]}}}}"
        )
    };
    let (mig, claim) = ("limits: {nvidia.com/mig-1g.10gb: 1}", "claims: [{name: gpus}]");
    let pods = [
        pod("trainmeter.dev/inject: 'true'", ""),
        pod("", mig),
        pod("", claim),
        pod("", ""),
        pod("", "limits: {nvidia.com/gpu: 0}"),
        pod("trainmeter.dev/inject: 'false'", mig),
    ];
    let injected =
        in_a_file(job("acme.example/v1", "Training", &format!("{{a/b: [{}]}}", pods.join(", ")))).unwrap();
    assert_eq!(
        Vec::from_iter(injected["spec"]["a/b"].items().iter().map(is_injected)),
        [true, true, true, false, false, false]
    );
}

#[test]
fn another_injectors_container_is_not_the_jobs() {
    for first in ["linkerd-proxy", "istio-proxy", "wait"] {
        let pod = read(&format!(
            "{{metadata: {{labels: {{workflows.argoproj.io/workflow: w}}}}, spec: {{containers: [{{name: {first}}}, {{name: main}}]}}}}"
        ));
        assert_eq!(target(&pod, kinds::POD).unwrap().0, 1);
    }
}

#[test]
fn pods_of_an_unknown_owner_join_only_if_they_meet_or_are_one_gang() {
    let gang = |uid: &str, label: &str, address: &str| {
        let metadata =
            format!("{{ownerReferences: [{{controller: true, name: n, uid: {uid}}}], labels: {{{label}}}}}");
        kinds::gang(&read(&format!(
            "{{metadata: {metadata}, spec: {{containers: [{{env: [{{name: MASTER_ADDR, value: '{address}'}}]}}]}}}}"
        )))
    };
    assert!(gang("u", "", "head").is_some() && gang("u", "kueue.x-k8s.io/pod-group-name: g", "").is_some());
    assert!(
        gang("u", "", "head") != gang("u", "", "other") && gang("u", "", "head") != gang("v", "", "head")
    );
    assert_eq!(
        ["", "localhost:29500", "$(POD_IP)"].map(|address| gang("u", "", address)),
        [None, None, None]
    );
}

#[test]
fn a_volcano_task_with_a_topology_policy_gets_whole_cpus() {
    let task = |policy: &str| {
        let container = json!({"name": "main", "command": ["x"], "resources": {"limits": {"cpu": 4}}});
        json!({"name": policy, "replicas": 1, "topologyPolicy": policy, "template": {"spec": {"containers": [container]}}})
    };
    let spec = json!({"tasks": [task("restricted"), task("none")]});
    let mut documents = [json!({"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "spec": spec})];
    for target in manifests::targets(&documents).unwrap() {
        target.inject(&mut documents, &settings(), None).unwrap();
    }
    let cpu = |task: usize| {
        &documents[0]["spec"]["tasks"][task]["template"]["spec"]["initContainers"][0]["resources"]["limits"]["cpu"]
    };
    assert_eq!([cpu(0), cpu(1)], ["1", "200m"]);
}

#[test]
fn a_runtime_or_a_ray_service_is_left_to_the_webhook() {
    for (version, kind) in [("ray.io/v1", "RayService"), ("trainer.kubeflow.org/v1alpha1", "TrainingRuntime")]
    {
        let object = |gpus: u32| {
            let container =
                json!({"image": "x", "command": ["x"], "resources": {"limits": {"nvidia.com/gpu": gpus}}});
            [
                json!({"apiVersion": version, "kind": kind, "spec": {"template": {"spec": {"containers": [container]}}}}),
            ]
        };
        assert!(
            manifests::targets(&object(1)).is_err_and(|error| error.to_string().contains("only the webhook"))
        );
        assert!(manifests::targets(&object(0)).unwrap().is_empty());
    }
}
