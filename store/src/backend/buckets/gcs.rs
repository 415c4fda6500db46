//! A client for Google Cloud Storage, from Google's usual credentials.

use super::http::TypedRefusals;
use super::scheme::{Client, Connect, Scheme, is_endpoint};
use anyhow::{Context, Result, anyhow, bail, ensure};
use object_store::ClientOptions;
use object_store::gcp::GoogleCloudStorageBuilder;
use trainmeter_proto::text::read_settings;

pub const SCHEME: Scheme = Scheme {
    name: "gs",
    settings_hint: "a key's file goes in GOOGLE_APPLICATION_CREDENTIALS",
    connect: |request| Box::pin(async move { connect(&request) }),
};

const FILE_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
const GCLOUDS_FILE: &str = ".config/gcloud/application_default_credentials.json";

/// No message quotes the variable or the file, since either may hold a key.
fn with_file(
    builder: GoogleCloudStorageBuilder,
    path: &str,
) -> Result<(GoogleCloudStorageBuilder, &'static str)> {
    let text =
        read_settings(path).with_context(|| format!("cannot read the file that {FILE_VARIABLE} names"))?;
    let file: serde_json::Value = serde_json::from_str(&text).unwrap_or_default();
    Ok(match file["type"].as_str() {
        Some("service_account") => (builder.with_service_account_key(text), "a service account's key"),
        Some("authorized_user") => (builder.with_application_credentials(path), "your gcloud login"),
        _ => bail!(
            "the Google credentials are neither a service account's key nor a user's login; name a key in {FILE_VARIABLE}, or run `gcloud auth application-default login`"
        ),
    })
}

fn connect(request: &Connect<'_>) -> Result<Client> {
    let settings = request.settings("GOOGLE_");
    let mut builder = GoogleCloudStorageBuilder::new().with_bucket_name(request.bucket);
    if let Some(url) = settings.get("GOOGLE_BASE_URL") {
        ensure!(is_endpoint(url), "GOOGLE_BASE_URL must be a URL, such as https://storage.googleapis.com");
        let options = ClientOptions::new().with_allow_http(url.starts_with("http://"));
        builder = builder.with_base_url(url.trim_end_matches('/')).with_client_options(options);
    }
    let gclouds = std::env::home_dir().map(|home| home.join(GCLOUDS_FILE)).filter(|file| file.exists());
    let (builder, source) = match settings
        .get(FILE_VARIABLE)
        .cloned()
        .or(gclouds.map(|file| file.display().to_string()))
    {
        Some(path) => with_file(builder, &path)?,
        // The metadata server would lend a job its node's rights, and elsewhere looks like a network fault.
        None if request.instance_credentials => (builder, "the metadata server's identity"),
        None => bail!(
            "no Google credentials: set {FILE_VARIABLE}, run `gcloud auth application-default login`, or pass --instance-credentials for Workload Identity or the VM's service account"
        ),
    };
    let client = builder.with_retry(request.retries()).with_http_connector(TypedRefusals).build();
    Ok(Client::new(
        client.map_err(|_| anyhow!("the file with {source} is damaged; fetch it again"))?,
        source.into(),
    ))
}
