//! A client for Azure Blob Storage, from the usual `AZURE_*` variables.

use super::http::TypedRefusals;
use super::scheme::{Client, Connect, Scheme, Variables, is_endpoint};
use anyhow::{Context, Result, anyhow, bail, ensure};
use object_store::azure::{AzureConfigKey as Setting, MicrosoftAzureBuilder};

pub const SCHEME: Scheme = Scheme {
    name: "az",
    settings_hint: "that is the container; the account and its key go in the AZURE_STORAGE_* variables",
    connect: |request| Box::pin(async move { connect(&request) }),
};

const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";

/// What the variables say, the more particular last. Azure's own tools and object_store differ in their names.
fn configure(variables: &Variables) -> Result<MicrosoftAzureBuilder> {
    let parts = variables.get(CONNECTION_STRING).into_iter().flat_map(|text| text.split(';'));
    let parts = Variables::from_iter(
        parts.filter_map(|part| part.trim().split_once('=')).map(|(key, value)| (key.into(), value.into())),
    );
    ensure!(
        !variables.contains_key(CONNECTION_STRING)
            || ["AccountName", "BlobEndpoint"].iter().any(|key| parts.contains_key(*key)),
        "{CONNECTION_STRING} has no AccountName or BlobEndpoint; copy all of it, and put it in quotes"
    );
    let in_another_cloud = parts.get("AccountName").zip(parts.get("EndpointSuffix"));
    let in_another_cloud =
        in_another_cloud.map(|(account, suffix)| format!("https://{account}.blob.{suffix}"));
    let of_the_endpoint =
        parts.get("BlobEndpoint").and_then(|url| Some(url.split_once("://")?.1.split('.').next()?.into()));
    let named = [
        (Setting::AccountName, parts.get("AccountName").or(of_the_endpoint.as_ref())),
        (Setting::AccessKey, parts.get("AccountKey")),
        (Setting::SasKey, parts.get("SharedAccessSignature")),
        (Setting::Endpoint, parts.get("BlobEndpoint").or(in_another_cloud.as_ref())),
        (Setting::AccountName, variables.get("AZURE_STORAGE_ACCOUNT")),
        (Setting::AccessKey, variables.get("AZURE_STORAGE_KEY")),
    ];
    let own =
        variables.iter().filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value)));
    let all = named.into_iter().filter_map(|(setting, value)| Some((setting, value?))).chain(own);
    Ok(all
        .fold(MicrosoftAzureBuilder::new(), |builder, (setting, value)| builder.with_config(setting, value)))
}

/// object_store's name for it, and ours. What is meant for storage comes before an identity that a pod may have for
/// other things. The metadata service would lend a job its node's rights, and elsewhere looks like a network fault.
fn credentials(
    builder: &MicrosoftAzureBuilder,
    instance_credentials: bool,
) -> Result<(&'static str, &'static str)> {
    let has = |setting| builder.get_config_value(&setting).is_some();
    let is_on = |setting| builder.get_config_value(&setting).is_some_and(|value| value == "true");
    let has_an_application = has(Setting::ClientId) && has(Setting::AuthorityId);
    Ok(match () {
        () if has(Setting::AccessKey) => ("access_key", "the account's key"),
        () if has(Setting::SasKey) => ("sas_token", "a SAS token"),
        () if has_an_application && has(Setting::FederatedTokenFile) => {
            ("workload_identity", "a workload identity")
        }
        () if has_an_application && has(Setting::ClientSecret) => ("client_secret", "a service principal"),
        () if has(Setting::FederatedTokenFile) || has(Setting::ClientSecret) => {
            bail!("an Azure identity also needs AZURE_CLIENT_ID and AZURE_TENANT_ID")
        }
        () if is_on(Setting::UseAzureCli) => ("azure_cli", "your az login"),
        () if instance_credentials => ("managed_identity", "the VM's managed identity"),
        () => bail!(
            "no Azure credentials: set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or {CONNECTION_STRING}, use workload identity, set AZURE_USE_AZURE_CLI=true after `az login`, or pass --instance-credentials for the VM's managed identity"
        ),
    })
}

fn connect(request: &Connect<'_>) -> Result<Client> {
    let mut builder = configure(&request.settings("AZURE_"))?;
    let account = builder.get_config_value(&Setting::AccountName);
    let account = account
        .context(format!("no Azure storage account: set AZURE_STORAGE_ACCOUNT or {CONNECTION_STRING}"))?;
    ensure!(
        account.chars().all(|c| c.is_ascii_alphanumeric()),
        "AZURE_STORAGE_ACCOUNT must be only the account's name"
    );
    if let Some(url) = builder.get_config_value(&Setting::Endpoint) {
        ensure!(
            is_endpoint(&url),
            "AZURE_STORAGE_ENDPOINT must be a URL, such as https://ACCOUNT.blob.core.windows.net"
        );
        builder = builder
            .with_allow_http(url.starts_with("http://"))
            .with_endpoint(url.trim_end_matches('/').into());
    }
    // The workload identity webhook ends it with a slash, to which object_store adds another.
    if let Some(url) = builder.get_config_value(&Setting::AuthorityHost) {
        ensure!(
            is_endpoint(&url),
            "AZURE_AUTHORITY_HOST must be a URL, such as https://login.microsoftonline.com"
        );
        builder = builder.with_authority_host(url.trim_end_matches('/'));
    }
    let (kind, source) = credentials(&builder, request.instance_credentials)?;
    let builder = builder.with_config(Setting::CredentialType, kind).with_container_name(request.bucket);
    let client = builder.with_retry(request.retries()).with_http_connector(TypedRefusals).build();
    // Its own message may quote the key.
    let client = client
        .map_err(|_| anyhow!("{source} or another AZURE_* setting is not well formed; copy it again"))?;
    Ok(Client::new(client, source.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> MicrosoftAzureBuilder {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        configure(&pairs.map(|(name, value)| (name.into(), value.into())).collect()).unwrap()
    }

    #[test]
    fn a_connection_string_names_the_account_its_cloud_and_its_key_or_token() {
        let of = |text: &str, setting| {
            read(&format!("{CONNECTION_STRING}={text}")).get_config_value(&setting).unwrap()
        };
        let portal = "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=a2V5==;EndpointSuffix=core.chinacloudapi.cn";
        assert_eq!(of(portal, Setting::Endpoint), "https://a.blob.core.chinacloudapi.cn");
        assert_eq!(of(portal, Setting::AccessKey), "a2V5==");
        let shared = "BlobEndpoint=https://b.blob.core.windows.net/;SharedAccessSignature=sv=1&sig=x";
        assert_eq!([of(shared, Setting::AccountName), of(shared, Setting::SasKey)], ["b", "sv=1&sig=x"]);
    }

    #[test]
    fn half_a_setting_never_falls_through_to_the_metadata_service() {
        let kind = |variables, may_ask| credentials(&read(variables), may_ask).ok().map(|(kind, _)| kind);
        assert_eq!(
            [kind("AZURE_CLIENT_ID=c", false), kind("AZURE_FEDERATED_TOKEN_FILE=f", true)],
            [None, None]
        );
        assert_eq!(kind("AZURE_CLIENT_ID=c", true), Some("managed_identity"));
        assert_eq!(
            kind("AZURE_CLIENT_ID=c AZURE_TENANT_ID=t AZURE_FEDERATED_TOKEN_FILE=f", false),
            Some("workload_identity")
        );
    }
}
