//! From a pod to the patch that has it measured. No I/O.
//!
//! The patch only adds: an init container that copies the agent into a volume,
//! words in front of the training container's command, variables, and a native
//! sidecar that ships the spool.

mod annotations;
pub mod architecture;
mod patch;
mod room;
mod target;
#[cfg(test)]
pub(crate) mod tests;
mod variables;

pub use annotations::STATUS;
pub use patch::Patch;
pub use target::{gpus_of, target, wants_gpus};
pub(crate) use variables::KEY_PREFIX;

use crate::kinds::{Kind, Place};
use crate::{AUDIENCE, Json};
use annotations::Annotations;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use trainmeter_agent::delivery::CollectorUrl;
use variables::plain;

const AGENT_FOLDER: &str = "/trainmeter";
pub const AGENT: &str = "/trainmeter/trainmeter-agent";
const SPOOL_FOLDER: &str = "/trainmeter-spool";
pub const PASS_FOLDER: &str = "/trainmeter-pass";
const INSTALLER: &str = "trainmeter-install";
const USER: u32 = 65532;
const ISTIO_BYPASS: &str = "traffic.sidecar.istio.io/excludeOutboundPorts";

// The kubelet evicts a pod whose volume outgrows its limit, so each has ample room.
const AGENT_VOLUME_MIB: u64 = 128;
const SPOOL_MIB: u64 = 256;
const SPOOL_VOLUME_MIB: u64 = 2 * SPOOL_MIB;
const KUBEBENCH_VOLUME: &str = "100Gi";

pub const DEFAULT_IMAGE: &str = concat!("localhost/trainmeter-agent:", env!("CARGO_PKG_VERSION"));
pub const DEFAULT_CPU: &str = "200m";
pub const DEFAULT_MEMORY: &str = "128Mi";

#[derive(Clone)]
pub enum Token {
    /// The pod's own, projected for our audience.
    ServiceAccount,
    /// The key `token` of this Secret in the pod's namespace.
    Secret(String),
}

#[derive(Clone)]
pub struct InjectSettings {
    pub image: String,
    /// Those that the image is built for, as Kubernetes names them.
    pub architectures: Vec<String>,
    pub pull_policy: String,
    pub pull_secrets: Vec<String>,
    pub collector: CollectorUrl,
    /// PEM.
    pub ca: Option<String>,
    pub token: Token,
    pub sidecar: bool,
    /// Both the request and the limit of our containers.
    pub cpu: String,
    pub memory: String,
}

/// How an image starts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entrypoint {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

/// Text that Kubernetes will not search for `$(NAME)`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

pub fn is_injected(pod: &Value) -> bool {
    pod["spec"]["initContainers"].items().iter().any(|container| container["name"] == INSTALLER)
}

/// Checks a CA that goes into an annotation, which anybody may read.
pub fn ca_for_pods(text: String) -> Result<String> {
    ensure!(
        text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY"),
        "--ca-file must hold PEM certificates, and no key"
    );
    ensure!(
        text.len() <= 64 << 10,
        "--ca-file is too large for a pod to carry; name only the collector's CA"
    );
    Ok(text.replace('\r', ""))
}

/// Unless it is labelled `"false"`.
pub(crate) fn label_for_webhook(template: &mut Value) {
    let mut patch = Patch::of(template);
    if template["metadata"]["labels"][crate::INJECT_LABEL] != "false" {
        patch.add(&["metadata", "labels", crate::INJECT_LABEL], "true".into());
    }
    *template = patch.document;
}

/// A wrong one would have every pod rejected.
pub fn quantity(text: &str) -> Result<String, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let is_valid = number.parse::<f64>().is_ok_and(|number| number > 0.0)
        && ["", "m", "k", "M", "G", "T", "Ki", "Mi", "Gi", "Ti"].contains(&unit);
    is_valid.then(|| text.into()).ok_or_else(|| "expected a quantity, such as 200m or 128Mi".into())
}

/// The image whose entry point `patch` will need.
pub fn image_to_look_up(pod: &Value, kind: Kind) -> Result<Option<&str>> {
    let (_, container) = target(pod, kind)?;
    let is_known = !container["command"].items().is_empty() || Annotations::of(pod)?.entrypoint.is_some();
    Ok((!is_known).then(|| container["image"].text()))
}

/// For a pod that is already injected, the patch is empty. An error says why the pod must be left alone.
pub fn patch(
    pod: &Value,
    place: &Place,
    settings: &InjectSettings,
    image: Option<&Entrypoint>,
) -> Result<Patch> {
    let mut patch = Patch::of(pod);
    if is_injected(pod) {
        return Ok(patch);
    }
    let (annotations, (index, container)) = (Annotations::of(pod)?, target(pod, place.kind)?);
    check_room(pod, container)?;
    let has_sidecar = annotations.sidecar.unwrap_or(settings.sidecar);
    let is_kubebench = annotations.kubebench || container.to_string().contains("KUBEBENCH_");
    let mut pod = Injection { patch: &mut patch, pod, container, index: index.to_string(), settings };

    pod.wrap_command(&annotations, image)?;
    if is_kubebench {
        pod.add_kubebench(place, &annotations);
    }
    let (delivery, pass) = (pod.delivery_variables(), mount("pass", PASS_FOLDER, true));
    let mut variables = variables::identity(place, &annotations, container);
    variables.extend([
        plain("TRAINMETER_SPOOL", SPOOL_FOLDER),
        plain("TRAINMETER_LINKS", SPOOL_FOLDER),
        plain("TRAINMETER_SPOOL_SIZE", format!("{}MiB", room::spool_mib(&pod.pod["spec"], has_sidecar))),
        plain("TRAINMETER_FLUSH_TIMEOUT", room::FLUSH_TIMEOUT),
        plain("TRAINMETER_POD_RESTART_POLICY", pod.pod["spec"]["restartPolicy"].as_str().unwrap_or("Always")),
    ]);
    variables.extend(if has_sidecar { vec![plain("TRAINMETER_SIDECAR", "true")] } else { delivery.clone() });
    // That policy shows the log's tail only while the file is empty.
    if container["terminationMessagePolicy"] != "FallbackToLogsOnError" {
        let path = container["terminationMessagePath"].as_str().unwrap_or("/dev/termination-log");
        variables.push(plain("TRAINMETER_TERMINATION_LOG", literal(path)));
    }
    variables.into_iter().for_each(|variable| pod.set_variable("-", variable));
    let spool = mount("spool", SPOOL_FOLDER, false);
    for mount in [mount("agent", AGENT_FOLDER, true), spool.clone()]
        .into_iter()
        .chain((!has_sidecar).then(|| pass.clone()))
    {
        pod.add_to_container(&["volumeMounts", "-"], mount);
    }

    pod.add_volumes();
    pod.add_container(json!({"name": INSTALLER, "args": ["install", "/volume"], "volumeMounts": [mount("agent", "/volume", false)]}));
    if has_sidecar {
        let timeout = format!("{}s", room::sidecar_timeout_s(&pod.pod["spec"]));
        let args = [
            "ship",
            "--follow",
            "--spool",
            SPOOL_FOLDER,
            "--timeout",
            &timeout,
            "--termination-log",
            "/dev/termination-log",
        ];
        pod.add_container(json!({"name": "trainmeter-ship", "restartPolicy": "Always", "args": args, "env": delivery, "volumeMounts": [spool, pass]}));
    }
    pod.annotate();
    Ok(patch)
}

/// What the runtime would put in front of the container's own words.
fn words_of_image(
    container: &Value,
    annotations: &Annotations,
    image: Option<&Entrypoint>,
) -> Result<Vec<String>> {
    if !container["command"].items().is_empty() {
        return Ok(Vec::new());
    }
    let annotated =
        annotations.entrypoint.clone().map(|entrypoint| Entrypoint { entrypoint, cmd: Vec::new() });
    let Entrypoint { entrypoint, cmd } =
        annotated.as_ref().or(image).context("its container has no command")?;
    let has_args = !container["args"].items().is_empty();
    ensure!(
        has_args || !entrypoint.is_empty() || !cmd.is_empty(),
        "neither its container nor the image has a command"
    );
    Ok(entrypoint.iter().chain(cmd.iter().filter(|_| !has_args)).cloned().collect())
}

/// The command that would be measured. It fails where `patch` would.
pub fn job_command(pod: &Value, kind: Kind, image: Option<&Entrypoint>) -> Result<Vec<String>> {
    let (_, container) = target(pod, kind)?;
    if !is_injected(pod) {
        check_room(pod, container)?;
    }
    let own = ["command", "args"].into_iter().flat_map(|key| container[key].items());
    let own = own.map(|word| word.as_str().map_or(word.to_string(), str::to_owned));
    Ok(words_of_image(container, &Annotations::of(pod)?, image)?.into_iter().chain(own).collect())
}

fn check_room(pod: &Value, container: &Value) -> Result<()> {
    let spec = &pod["spec"];
    let is_windows = spec["os"]["name"] == "windows" || spec["nodeSelector"]["kubernetes.io/os"] == "windows";
    ensure!(!is_windows, "the agent runs only on Linux");
    let ours =
        ["agent", "spool", "pass", "ship", "kubebench-config", "kubebench-data", "kubebench-experiments"];
    for item in ["volumes", "containers", "initContainers"].into_iter().flat_map(|key| spec[key].items()) {
        let name = item["name"].text();
        ensure!(
            name.strip_prefix("trainmeter-").is_none_or(|name| !ours.contains(&name)),
            "it already has something named {name}"
        );
    }
    for path in container["volumeMounts"].items().iter().map(|mount| mount["mountPath"].text()) {
        let is_within = |folder: &&str| std::path::Path::new(path).starts_with(folder);
        ensure!(![AGENT_FOLDER, SPOOL_FOLDER, PASS_FOLDER].iter().any(is_within), "it already mounts {path}");
    }
    Ok(())
}

fn mount(volume: &str, path: &str, is_read_only: bool) -> Value {
    json!({"name": format!("trainmeter-{volume}"), "mountPath": path, "readOnly": is_read_only})
}

/// A projected volume with the token and the CA, and the annotations that it needs.
pub fn pass_volume(settings: &InjectSettings) -> (Value, Value) {
    let token = match &settings.token {
        Token::ServiceAccount => json!({"serviceAccountToken": {"audience": AUDIENCE, "path": "token"}}),
        // A Secret that is missing must not keep the job from starting.
        Token::Secret(name) => {
            json!({"secret": {"name": name, "optional": true, "items": [{"key": "token", "path": "token"}]}})
        }
    };
    // Carried by the pod itself, since a ConfigMap would be needed in every namespace.
    let field = json!({"fieldPath": format!("metadata.annotations['{}']", annotations::CA)});
    let ca = settings
        .ca
        .as_ref()
        .map(|_| json!({"downwardAPI": {"items": [{"path": "ca.crt", "fieldRef": field}]}}));
    let annotations = settings.ca.iter().map(|ca| (annotations::CA, &**ca)).collect();
    (json!({"sources": Vec::from_iter([token].into_iter().chain(ca))}), annotations)
}

struct Injection<'a> {
    patch: &'a mut Patch,
    pod: &'a Value,
    container: &'a Value,
    index: String,
    settings: &'a InjectSettings,
}

impl Injection<'_> {
    fn add_to_container(&mut self, path: &[&str], value: Value) {
        self.patch.add(&[&["spec", "containers", &self.index], path].concat(), value);
    }

    /// Sets a variable, unless the container sets it for itself.
    fn set_variable(&mut self, position: &str, variable: Value) {
        if self.container["env"].items().iter().all(|own| own["name"] != variable["name"]) {
            self.add_to_container(&["env", position], variable);
        }
    }

    fn add_volume(&mut self, name: &str, kind: &str, source: Value) {
        self.patch
            .add(&["spec", "volumes", "-"], json!({"name": format!("trainmeter-{name}"), kind: source}));
    }

    /// The container's own words stay as they are, so that their `$(NAME)` still work.
    fn wrap_command(&mut self, annotations: &Annotations, image: Option<&Entrypoint>) -> Result<()> {
        let of_image = words_of_image(self.container, annotations, image)?;
        let words =
            [vec![AGENT.into(), "run".into()], annotations.flags.clone(), vec!["--".into()], of_image]
                .concat();
        for (position, word) in words.iter().enumerate() {
            self.add_to_container(&["command", &position.to_string()], literal(word).into());
        }
        Ok(())
    }

    fn add_kubebench(&mut self, place: &Place, annotations: &Annotations) {
        for variable in variables::kubebench(place, annotations).into_iter().rev() {
            self.set_variable("0", variable);
        }
        self.set_variable("-", plain("TRAINMETER_COLLECT", "$(KUBEBENCH_EXP_PATH)"));
        let claims = annotations
            .kubebench_claims
            .iter()
            .map(|(name, claim)| (*name, "persistentVolumeClaim", json!({"claimName": claim})));
        for (name, kind, source) in
            claims.chain([("experiments", "emptyDir", json!({"sizeLimit": KUBEBENCH_VOLUME}))])
        {
            let (volume, path) = (format!("kubebench-{name}"), format!("/kubebench/{name}"));
            let covers_it = |own: &Value| std::path::Path::new(&path).starts_with(own["mountPath"].text());
            if !self.container["volumeMounts"].items().iter().any(covers_it) {
                self.add_volume(&volume, kind, source);
                self.add_to_container(&["volumeMounts", "-"], mount(&volume, &path, false));
            }
        }
    }

    fn delivery_variables(&self) -> Vec<Value> {
        let ca =
            self.settings.ca.as_ref().map(|_| plain("TRAINMETER_CA_FILE", format!("{PASS_FOLDER}/ca.crt")));
        let token = plain("TRAINMETER_TOKEN_FILE", format!("{PASS_FOLDER}/token"));
        [plain("TRAINMETER_COLLECTOR", self.settings.collector.to_string()), token]
            .into_iter()
            .chain(ca)
            .collect()
    }

    fn add_volumes(&mut self) {
        for (name, mib) in [("agent", AGENT_VOLUME_MIB), ("spool", SPOOL_VOLUME_MIB)] {
            self.add_volume(name, "emptyDir", json!({"sizeLimit": format!("{mib}Mi")}));
        }
        self.add_volume("pass", "projected", pass_volume(self.settings).0);
        let own_secrets = self.pod["spec"]["imagePullSecrets"].items();
        for secret in self
            .settings
            .pull_secrets
            .iter()
            .map(|name| json!({"name": name}))
            .filter(|secret| !own_secrets.contains(secret))
        {
            self.patch.add(&["spec", "imagePullSecrets", "-"], secret);
        }
    }

    /// Adds an init container after the pod's own.
    fn add_container(&mut self, mut container: Value) {
        container["image"] = self.settings.image.clone().into();
        container["imagePullPolicy"] = self.settings.pull_policy.clone().into();
        container["securityContext"] = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        // Otherwise the image's user or the pod's applies, and OpenShift may choose its own.
        if self.pod["spec"]["securityContext"]["runAsUser"] == 0 {
            container["securityContext"]["runAsUser"] = USER.into();
        }
        if let Some(amounts) = self.amounts() {
            container["resources"] = json!({"requests": amounts, "limits": amounts});
        }
        self.patch.add(&["spec", "initContainers", "-"], container);
    }

    /// Equal requests and limits keep a pod Guaranteed and satisfy a quota. None keep it BestEffort.
    fn amounts(&self) -> Option<Value> {
        let spec = &self.pod["spec"];
        let resources = || {
            ["containers", "initContainers"]
                .into_iter()
                .flat_map(|key| spec[key].items())
                .map(|container| &container["resources"])
        };
        let has = |name: &str| {
            resources().any(|own| !own["limits"][name].is_null() || !own["requests"][name].is_null())
        };
        let mut amounts = serde_json::Map::new();
        // Containers may not ask for more than the pod as a whole has.
        if spec["resources"].as_object().is_none_or(|own| own.is_empty()) {
            // A queue admits no pod that asks for something which it does not cover.
            let ours = [("cpu", &self.settings.cpu), ("memory", &self.settings.memory)].into_iter();
            amounts.extend(
                ours.filter(|(name, _)| has(name)).map(|(name, amount)| (name.into(), json!(amount))),
            );
        }
        // Our volumes count against the sum of the containers' limits.
        if resources().any(|own| !own["limits"]["ephemeral-storage"].is_null()) {
            amounts.insert(
                "ephemeral-storage".into(),
                json!(format!("{}Mi", AGENT_VOLUME_MIB + SPOOL_VOLUME_MIB)),
            );
        }
        (!amounts.is_empty()).then(|| amounts.into())
    }

    fn annotate(&mut self) {
        let own = self.pod["metadata"]["annotations"][ISTIO_BYPASS]
            .text()
            .split(',')
            .map(|port| port.trim().to_owned());
        let mut ports = Vec::from_iter(own.filter(|port| !port.is_empty()));
        // The job's own web traffic must stay in the mesh.
        for port in self.settings.collector.ports().filter(|port| !["80", "443"].contains(port)) {
            ports.extend((!ports.iter().any(|known| known == port)).then(|| port.into()));
        }
        if !ports.is_empty() {
            self.patch.annotate(ISTIO_BYPASS, &ports.join(","));
        }
        if let Some(ca) = &self.settings.ca {
            self.patch.annotate(annotations::CA, ca);
        }
        self.patch.annotate(STATUS, "injected");
        self.patch.add(&["metadata", "labels", crate::INJECTED_LABEL], "true".into());
    }
}
