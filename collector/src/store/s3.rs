//! An S3 client from the usual `AWS_*` variables.

use anyhow::bail;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::{ClientConfigKey, RetryConfig};
use std::time::Duration;

/// The client, and where its credentials come from.
pub fn connect(bucket: &str, instance_credentials: bool) -> anyhow::Result<(AmazonS3, &'static str)> {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let builder = configure(variables).with_bucket_name(bucket);
    for (setting, variable) in [
        (Setting::Endpoint, "AWS_ENDPOINT_URL"),
        (Setting::S3Endpoint, "AWS_ENDPOINT_URL_S3"),
        (Setting::StsEndpoint, "AWS_ENDPOINT_URL_STS"),
    ] {
        // object_store panics on a bad one.
        let is_url = |text: String| {
            !text.contains(' ')
                && url::Url::parse(&text).is_ok_and(|url| ["http", "https"].contains(&url.scheme()))
        };
        if !builder.get_config_value(&setting).is_none_or(is_url) {
            bail!("{variable} must be a URL, such as https://s3.example.com or http://127.0.0.1:9000");
        }
    }
    let region = builder.get_config_value(&Setting::Region).unwrap_or_default();
    if !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        bail!("AWS_REGION must be a region's name, such as us-east-1");
    }
    let credentials = credential_source(&builder, instance_credentials)?;
    Ok((builder.build()?, credentials))
}

fn configure(variables: impl Iterator<Item = (String, String)>) -> AmazonS3Builder {
    // A failure should be told in seconds; the agent's spool does the long waiting.
    let mut builder = AmazonS3Builder::new().with_retry(RetryConfig {
        max_retries: 2,
        retry_timeout: Duration::from_secs(10),
        ..RetryConfig::default()
    });
    for (name, value) in variables.filter(|(name, _)| name.starts_with("AWS_")) {
        // A Secret made with `echo` ends in a newline.
        if let (Ok(setting), false) = (name.to_ascii_lowercase().parse(), value.trim().is_empty()) {
            builder = builder.with_config(setting, value.trim());
        }
    }
    let endpoint =
        builder.get_config_value(&Setting::S3Endpoint).or(builder.get_config_value(&Setting::Endpoint));
    match endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
        true => builder.with_config(Setting::Client(ClientConfigKey::AllowHttp), "true"),
        false => builder,
    }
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
            "no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (profiles are not read), use IRSA or EKS Pod Identity, or pass --instance-credentials for the EC2 instance's role"
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(variables: &str, instance_credentials: bool) -> Option<&'static str> {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let builder = configure(pairs.map(|(name, value)| (name.into(), value.into())));
        credential_source(&builder, instance_credentials).ok()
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
