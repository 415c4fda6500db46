//! `trainmeter report` and `trainmeter serve`

use crate::collect::{AccessFlags, address, become_a_service, gate};
use crate::results::{ResultsFlags, RunArgument};
use anyhow::{Context, Result};
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;
use trainmeter_agent::user;
use trainmeter_collector::listener::Listener;
use trainmeter_collector::reader::no_run;
use trainmeter_collector::web::WebApp;
use trainmeter_model::text::pretty_json;
use trainmeter_render::report;

#[derive(clap::Args)]
pub struct Report {
    /// Where the page goes [default: standard output, or on a terminal ID.html]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print what the page is made from
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: RunArgument,
}

impl Report {
    pub async fn run(self) -> Result<()> {
        let (results, id) = self.run.for_reading().await?;
        let view = results.view(&id).await?.with_context(|| no_run(&*results, &id))?;
        let text = if self.json { pretty_json(&view) } else { report::render(&view.result, &view.details) };
        let for_a_person =
            (std::io::stdout().is_terminal() && !self.json).then(|| format!("{id}.html").into());
        let Some(path) = self.output.or(for_a_person).filter(|path| path != "-") else {
            return crate::print(&text);
        };
        std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        user::say(&format!("the report is in {}", path.display()));
        Ok(())
    }
}

#[derive(clap::Args)]
#[command(mut_arg("token_file", |arg| arg.env(None).help("Admit only these tokens, as a collector does").help_heading("Access")))]
pub struct Serve {
    #[arg(long, alias = "http", value_name = "ADDR", default_value = "127.0.0.1:7448", value_parser = address)]
    listen: SocketAddr,
    #[command(flatten)]
    results: ResultsFlags,
    #[command(flatten)]
    access: AccessFlags,
}

impl Serve {
    pub async fn run(mut self) -> Result<()> {
        let token_file = self.results.collector_credentials.token_file.take();
        let is_exposed = self.access.check_exposure([self.listen], token_file.is_some());
        let (stop, gate) = (become_a_service()?, gate(token_file)?);
        let tls = self.access.tls(&gate, is_exposed)?;
        let (reader, has_tls) = (self.results.open().await?, tls.is_some());
        let listener = Listener::bind(self.listen, tls).await?;
        user::say(&format!(
            "serving {reader} at http{}://{}",
            if has_tls { "s" } else { "" },
            listener.address
        ));
        let is_local = self.access.is_local(&gate);
        WebApp { reader, gate, health: None, ca_file: None, has_tls, is_local }.serve(listener, stop).await
    }
}
