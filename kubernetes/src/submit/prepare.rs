//! What is done before anything is created.

use super::{LaunchFlags, Site};
use crate::cluster::Rejection;
use crate::file::{self, File};
use crate::inject::{self, InjectSettings, Patch, Token, architecture};
use crate::plan::{Object, Plan};
use crate::{INJECT_LABEL, manifests};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::collections::HashMap;
use trainmeter_agent::delivery::CollectorCredentials;
use trainmeter_agent::user;

/// Where `helm install trainmeter -n trainmeter` puts it.
const USUAL_COLLECTOR: &str = "https://trainmeter-collector.trainmeter.svc:7447";

fn settings(
    flags: &LaunchFlags,
    site: Option<&Site>,
    credentials: &CollectorCredentials,
) -> Result<InjectSettings> {
    let mut settings = match site.and_then(|site| site.chart.as_ref()) {
        Some(chart) => chart.settings.clone(),
        None => InjectSettings {
            image: inject::DEFAULT_IMAGE.into(),
            architectures: Vec::new(),
            pull_policy: "IfNotPresent".into(),
            pull_secrets: Vec::new(),
            collector: flags
                .collector
                .clone()
                .map_or_else(|| USUAL_COLLECTOR.parse(), Ok)
                .map_err(anyhow::Error::msg)?,
            ca: credentials.ca()?.map(inject::ca_for_pods).transpose()?,
            token: Token::ServiceAccount,
            sidecar: true,
            cpu: inject::DEFAULT_CPU.into(),
            memory: inject::DEFAULT_MEMORY.into(),
        },
    };
    if site.is_none() && flags.collector.is_none() {
        user::say(
            "note: a real run takes the agent's image and the collector's address and CA from the chart",
        );
    }
    settings.image = flags.agent_image.clone().unwrap_or(settings.image);
    let known = [&flags.architectures, &settings.architectures].into_iter().find(|named| !named.is_empty());
    settings.architectures = known.cloned().unwrap_or(vec![architecture::own().into()]);
    Ok(settings)
}

/// The webhook knows its image and may list nodes, which most users may not. So it is asked with a trial pod.
async fn architecture_for(
    template: &Value,
    settings: &InjectSettings,
    flags: &LaunchFlags,
    site: Option<&Site>,
) -> Result<Option<String>> {
    let is_charts_image = flags.agent_image.is_none() && flags.architectures.is_empty();
    if let Some(site) =
        site.filter(|site| is_charts_image && site.chart.as_ref().is_some_and(|chart| chart.has_webhook))
    {
        let metadata = json!({
            "generateName": "trainmeter-",
            "namespace": site.namespace,
            "labels": {INJECT_LABEL: "true"},
            "annotations": {"trainmeter.dev/entrypoint": "true"},
        });
        let trial =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]});
        if let Ok(Ok((_, pod))) = site.cluster.make(&trial, true).await
            && let Some(status) = pod["metadata"]["annotations"][inject::STATUS].as_str()
        {
            ensure!(inject::is_injected(&pod), "{status}");
            return Ok(pod["spec"]["nodeSelector"][architecture::LABEL].as_str().map(Into::into));
        }
    }
    match site {
        Some(site) => site.cluster.architecture_for(template, &settings.architectures).await,
        None => Ok(architecture::check_wishes(template, &settings.architectures).map(|()| None)?),
    }
}

/// Puts the plan's objects in their namespace, and adds the agent. What cannot be injected here is left to the webhook.
pub async fn prepare(
    plan: &mut Plan,
    flags: &LaunchFlags,
    site: Option<&Site>,
    namespace: Option<&String>,
    credentials: &CollectorCredentials,
) -> Result<()> {
    plan.check_mounts().map_err(anyhow::Error::msg)?;
    plan.notes.iter().for_each(|note| user::say(&format!("note: {note}")));
    if let Some(namespace) =
        site.map(|site| &site.namespace).or(namespace).or(plan.namespace.as_ref()).cloned()
    {
        plan.objects_mut()
            .for_each(|object| object.manifest["metadata"]["namespace"] = namespace.clone().into());
    }
    let (settings, mut images) = (settings(flags, site, credentials)?, HashMap::new());
    let has_webhook = site.is_none_or(|site| site.chart.as_ref().is_some_and(|chart| chart.has_webhook));
    for object in plan.jobs.iter_mut().flat_map(|job| &mut job.objects) {
        if manifests::needs_webhook(&object.manifest) && has_webhook {
            object.label_for_webhook();
            continue;
        }
        let documents = std::slice::from_mut(&mut object.manifest);
        for mut target in manifests::targets(documents)? {
            match architecture_for(&target.template, &settings, flags, site).await {
                Ok(pinned) => {
                    let mut patch = Patch::of(&target.template);
                    architecture::pin(&mut patch, pinned.as_deref());
                    target.template = patch.document;
                }
                Err(error) if site.is_some() => return Err(error.context(target.title)),
                Err(_) => {
                    target.label_for_webhook(documents);
                    continue;
                }
            }
            let Some(image) = inject::image_to_look_up(&target.template, target.place.kind)? else {
                target.inject(documents, &settings, None).with_context(|| target.title.clone())?;
                continue;
            };
            if !images.contains_key(image) {
                let found = match target.entrypoint(&flags.registries).await {
                    Err(error) if has_webhook => {
                        user::say(&format!("note: {} is left to the webhook: {error:#}", target.title));
                        None
                    }
                    found => found.with_context(|| target.title.clone())?,
                };
                images.insert(image.to_owned(), found);
            }
            match &images[image] {
                Some(entrypoint) => target
                    .inject(documents, &settings, Some(entrypoint))
                    .with_context(|| target.title.clone())?,
                None => target.label_for_webhook(documents),
            }
        }
    }
    Ok(())
}

/// Has the API server check the objects. Those that `may_exist` are then used as they are.
pub async fn rehearse<'a>(
    objects: impl Iterator<Item = (&'a Object, bool)>,
    file: Option<&File>,
    site: &Site,
) -> Result<()> {
    let flags = File::parse("the job", b"")?;
    let file = file.unwrap_or(&flags);
    for (object, may_exist) in objects {
        let reasons = match site.cluster.make(&object.manifest, true).await {
            Ok(Ok(_)) => continue,
            Ok(Err(Rejection::Exists)) if may_exist => continue,
            Ok(Err(Rejection::Exists)) => {
                vec![(
                    "/metadata/name".into(),
                    format!(
                        "{} is in {} already; delete it, or choose another name",
                        object.title(),
                        site.namespace
                    ),
                )]
            }
            Ok(Err(Rejection::Invalid(reasons))) => reasons,
            Err(error) => vec![("/kind".into(), format!("{error:#}"))],
        };
        for (field, reason) in reasons {
            file.mistake(
                &object.origin.as_ref().map_or(String::new(), |origin| format!("{origin}{field}")),
                reason,
            );
        }
    }
    file::check([file])
}
