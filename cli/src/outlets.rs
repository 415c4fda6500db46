//! `trainmeter export`, and the flags that name a webhook.

use crate::results::RunArgument;
use anyhow::{Context, Result};
use trainmeter_agent::{cli, user};
use trainmeter_collector::mlflow::Mlflow;
use trainmeter_collector::outlets::Webhook;
use trainmeter_collector::reader::no_run;
use trainmeter_model::text::pretty_json;

const WEBHOOK_VARIABLE: &str = "TRAINMETER_WEBHOOK_URL";
const PAGES_VARIABLE: &str = "TRAINMETER_PAGES_URL";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Tracker {
    /// The server at $MLFLOW_TRACKING_URI
    Mlflow,
}

#[derive(clap::Args)]
pub struct Export {
    /// Where to send it
    #[arg(long, value_enum)]
    to: Tracker,
    /// MLflow's experiment, which is made if need be [default: $MLFLOW_EXPERIMENT_NAME, else trainmeter]
    #[arg(long, value_name = "NAME")]
    experiment: Option<String>,
    /// Print where it is as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: RunArgument,
}

impl Export {
    pub async fn run(self) -> Result<()> {
        let Tracker::Mlflow = self.to;
        let (mlflow, (results, id)) =
            (Mlflow::from_environment(self.experiment)?, self.run.for_reading().await?);
        let view = results.view(&id).await?.with_context(|| no_run(&*results, &id))?;
        let exported = mlflow.export(&view).await.with_context(|| format!("cannot export {id}"))?;
        exported.warning.inspect(|warning| user::say(&format!("warning: {warning}")));
        crate::print(&if self.json { pretty_json(&exported) } else { format!("{}\n", exported.url) })
    }
}

#[derive(clap::Args)]
pub struct WebhookFlags {
    /// Post here, as to Slack, when a run fails, hangs, goes NaN or has faulty hardware. Other users can see a flag, so prefer the variable
    #[arg(long, alias = "webhook-url", value_name = "URL", env = WEBHOOK_VARIABLE, hide_env_values = true)]
    webhook: Option<String>,
    /// Where people reach the pages, for the link in such a message
    #[arg(long, value_name = "URL", env = PAGES_VARIABLE)]
    pages_url: Option<String>,
}

impl WebhookFlags {
    /// Not checked by clap, whose message would repeat a credential.
    pub fn webhook(&self) -> Result<Option<Webhook>> {
        let given = |text: &Option<String>| text.clone().filter(|text| !text.trim().is_empty());
        let pages = |text: String| {
            trainmeter_store::http_url(text.trim())
                .filter(|url| url.password().is_none())
                .context("--pages-url must be a URL such as https://trainmeter.example.com")
        };
        given(&self.webhook)
            .map(|url| Webhook::new(&url, given(&self.pages_url).map(pages).transpose()?))
            .transpose()
    }

    /// Exits with 2 if they are faulty. The processes that we start get them as variables, which no other user sees.
    ///
    /// # Safety
    /// No other thread may exist yet.
    pub unsafe fn check_and_pass_on(&self) {
        self.webhook().unwrap_or_else(|error| cli::refuse(&error.to_string()));
        for (name, value) in [(WEBHOOK_VARIABLE, &self.webhook), (PAGES_VARIABLE, &self.pages_url)] {
            // SAFETY: the caller has no other thread.
            value.iter().for_each(|value| unsafe { std::env::set_var(name, value) });
        }
    }
}
