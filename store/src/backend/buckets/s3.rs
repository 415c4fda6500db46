//! An S3 client from the usual `AWS_*` variables and profile.

use super::aws_profile::Profile;
use super::http::TypedRefusals;
use super::scheme::{Client, Connect, Scheme, Variables, environment, is_endpoint, usual_and_own};
use crate::backend::Access;
use anyhow::{Context, bail};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::{Certificate, ClientOptions};
use std::sync::Arc;

pub const SCHEME: Scheme = Scheme {
    name: "s3",
    settings_hint: "keys and the endpoint go in the AWS_* variables",
    connect: |request| Box::pin(connect(request)),
};

/// The `AWS_*` variables. For an archive, each `TRAINMETER_TO_AWS_*` replaces its namesake.
fn settings(all: impl Iterator<Item = (String, String)>, is_archive: bool) -> Variables {
    let [mut variables, own] = usual_and_own(all, "AWS_", is_archive);
    for (replaced, companion) in [
        ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"),
        ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
        ("AWS_PROFILE", "AWS_ACCESS_KEY_ID"),
        ("AWS_PROFILE", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_PROFILE", "AWS_SESSION_TOKEN"),
    ] {
        variables.retain(|name, _| name != companion || !own.contains_key(replaced));
    }
    variables.extend(own);
    variables.retain(|_, value| !value.is_empty());
    variables
}

async fn connect(request: Connect<'_>) -> anyhow::Result<Client> {
    let Connect { bucket, access, instance_credentials, variables: given } = request;
    let mut variables = settings(environment(), access == Access::Archive);
    variables.retain(|name, _| {
        name != "AWS_SESSION_TOKEN" || given.iter().all(|(name, _)| *name != "AWS_ACCESS_KEY_ID")
    });
    variables.extend(given.iter().map(|(name, value)| ((*name).to_owned(), value.clone())));
    let profile = add_profile(&mut variables).await?;
    let builder =
        configure(&variables, bucket)?.with_retry(request.retries()).with_http_connector(TypedRefusals);
    for (setting, variable) in [
        (Setting::Endpoint, "AWS_ENDPOINT_URL"),
        (Setting::S3Endpoint, "AWS_ENDPOINT_URL_S3"),
        (Setting::StsEndpoint, "AWS_ENDPOINT_URL_STS"),
    ] {
        if !builder.get_config_value(&setting).is_none_or(|text| is_endpoint(&text)) {
            bail!("{variable} must be a URL, such as https://s3.example.com or http://127.0.0.1:9000");
        }
    }
    let region = builder.get_config_value(&Setting::Region).unwrap_or_default();
    if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        bail!("AWS_REGION must be a region's name, such as us-east-1");
    }
    if let Some(profile) = profile {
        let source = format!("the AWS profile {}", profile.name);
        let region = if region.is_empty() { "us-east-1".into() } else { region };
        if let Some(provider) = profile.provider(region).await? {
            return Ok(Client::new(builder.with_credentials(Arc::new(provider)).build()?, source));
        }
    }
    let source = credential_source(&builder, instance_credentials)?;
    Ok(Client::new(builder.build()?, source.into()))
}

/// Fills in the profile's settings. Returns the profile, unless there is none or keys outrank it.
async fn add_profile(variables: &mut Variables) -> anyhow::Result<Option<Profile>> {
    let has_keys =
        ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].iter().any(|name| variables.contains_key(*name));
    let profile = Profile::of(variables);
    let settings = match profile.settings().await {
        Ok(Some(settings)) => settings,
        // A job's container inherits AWS_PROFILE more often than ~/.aws.
        _ if has_keys => return Ok(None),
        Ok(None) if profile.name == "default" => return Ok(None),
        Ok(None) => {
            bail!("AWS_PROFILE names {}, which is not in ~/.aws/config or ~/.aws/credentials", profile.name)
        }
        Err(error) => return Err(error),
    };
    for (name, value) in settings {
        let alias = match name {
            "AWS_REGION" => "AWS_DEFAULT_REGION",
            "AWS_ENDPOINT_URL" => "AWS_ENDPOINT",
            _ => name,
        };
        if !variables.contains_key(alias) {
            variables.entry(name.into()).or_insert(value);
        }
    }
    Ok(Some(profile).filter(|_| !has_keys))
}

fn configure(variables: &Variables, bucket: &str) -> anyhow::Result<AmazonS3Builder> {
    let get = |name: &str| variables.get(name).map(String::as_str);
    let endpoint = get("AWS_ENDPOINT_URL_S3").or(get("AWS_ENDPOINT_URL")).or(get("AWS_ENDPOINT"));
    let mut client = ClientOptions::new()
        .with_allow_http(endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")));
    if let Some(path) = get("AWS_CA_BUNDLE") {
        let bundle = trainmeter_proto::text::read_settings(path)
            .with_context(|| format!("cannot read {path}, which AWS_CA_BUNDLE names"))?;
        let certificates = Certificate::from_pem_bundle(bundle.as_bytes());
        let certificates = certificates.ok().filter(|found| !found.is_empty());
        let certificates = certificates
            .with_context(|| format!("{path}, which AWS_CA_BUNDLE names, holds no PEM certificate"))?;
        client = certificates.into_iter().fold(client, ClientOptions::with_root_certificate);
    }
    let mut builder = AmazonS3Builder::new().with_client_options(client);
    for (name, value) in variables {
        if let Ok(setting) = name.to_ascii_lowercase().parse() {
            builder = builder.with_config(setting, value);
        }
    }
    // A key without the scheme would be ignored, and the files written unencrypted.
    if get("AWS_SSE_KMS_KEY_ID").is_some() && get("AWS_SERVER_SIDE_ENCRYPTION").is_none() {
        builder = builder.with_config("aws_server_side_encryption".parse()?, "aws:kms");
    }
    if get("AWS_CHECKSUM_ALGORITHM").is_some_and(|name| name.parse::<object_store::aws::Checksum>().is_err())
    {
        bail!("AWS_CHECKSUM_ALGORITHM must be sha256 or crc64nvme");
    }
    match get("AWS_S3_ADDRESSING_STYLE") {
        None | Some("path" | "auto") => {}
        Some("virtual") => {
            builder = builder.with_virtual_hosted_style_request(true);
            if let Some((scheme, host)) =
                endpoint.and_then(|endpoint| endpoint.trim_end_matches('/').split_once("://"))
            {
                builder = builder.with_config(Setting::S3Endpoint, format!("{scheme}://{bucket}.{host}"));
            }
        }
        Some(_) => bail!("AWS_S3_ADDRESSING_STYLE must be path or virtual"),
    }
    Ok(builder.with_bucket_name(bucket))
}

/// In object_store's own order. Its last resort, the instance metadata service,
/// would lend a job its node's rights, and elsewhere looks like a network fault.
fn credential_source(builder: &AmazonS3Builder, instance_credentials: bool) -> anyhow::Result<&'static str> {
    let has = |setting| builder.get_config_value(&setting).is_some();
    Ok(match (has(Setting::AccessKeyId), has(Setting::SecretAccessKey)) {
        (true, true) => "access keys",
        (true, false) => bail!("AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is not"),
        (false, true) => bail!("AWS_SECRET_ACCESS_KEY is set, but AWS_ACCESS_KEY_ID is not"),
        _ if has(Setting::WebIdentityTokenFile) && has(Setting::RoleArn) => "a web identity (IRSA)",
        _ if has(Setting::ContainerCredentialsRelativeUri) => "the ECS task's role",
        _ if has(Setting::ContainerCredentialsFullUri) && has(Setting::ContainerAuthorizationTokenFile) => {
            "EKS Pod Identity"
        }
        _ if instance_credentials => "the instance's role",
        _ => bail!(
            "no S3 credentials: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, use IRSA or EKS Pod Identity, or pass --instance-credentials for the EC2 instance's role"
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str, is_archive: bool) -> Variables {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        settings(pairs.map(|(name, value)| (name.into(), value.into())), is_archive)
    }

    fn source(variables: &str, instance_credentials: bool) -> Option<&'static str> {
        credential_source(&configure(&read(variables, false), "b").unwrap(), instance_credentials).ok()
    }

    #[test]
    fn an_archive_with_its_own_keys_does_not_get_the_other_stores_session() {
        let both = "AWS_ACCESS_KEY_ID=a AWS_SESSION_TOKEN=s AWS_REGION=r TRAINMETER_TO_AWS_ACCESS_KEY_ID=b";
        assert_eq!(read(both, true), read("AWS_ACCESS_KEY_ID=b AWS_REGION=r", false));
        assert_eq!(read(both, false), read("AWS_ACCESS_KEY_ID=a AWS_SESSION_TOKEN=s AWS_REGION=r", false));
    }

    #[test]
    fn the_virtual_style_puts_the_bucket_into_the_endpoint() {
        let builder =
            configure(&read("AWS_ENDPOINT_URL=https://s3.test/ AWS_S3_ADDRESSING_STYLE=virtual", false), "b");
        assert_eq!(
            builder.unwrap().get_config_value(&Setting::S3Endpoint).as_deref(),
            Some("https://b.s3.test")
        );
    }

    #[test]
    fn half_a_setting_never_falls_through_to_the_metadata_service() {
        for half in [
            "",
            "AWS_ROLE_ARN=r",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI=u",
            "AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY=",
        ] {
            assert_eq!(source(half, false), None, "{half}");
            assert_eq!(source(half, true), Some("the instance's role"));
        }
        assert_eq!(source("AWS_ACCESS_KEY_ID=k", true), None);
    }
}
