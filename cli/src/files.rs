//! `trainmeter download` and `trainmeter attach`

use crate::read::print_result;
use crate::results::RunArgument;
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use trainmeter_agent::redact::Secrets;
use trainmeter_agent::user;
use trainmeter_collector::reader;
use trainmeter_compat::post_job;

#[derive(clap::Args)]
pub struct Download {
    #[command(flatten)]
    run: RunArgument,
    /// A new or empty folder [default: one named after the run]
    #[arg(value_name = "DIR", help_heading = None)]
    folder: Option<PathBuf>,
    /// Only config/ and output/, as kubebench's post-processors expect them, and an empty result/
    #[arg(long, help_heading = None)]
    as_kubebench: bool,
}

impl Download {
    pub async fn run(self) -> Result<()> {
        let (results, id) = self.run.in_its_store().await?;
        let folder = self.folder.unwrap_or_else(|| id.clone().into());
        let is_empty = std::fs::read_dir(&folder).map_or(true, |mut entries| entries.next().is_none());
        ensure!(is_empty, "{} is not empty; name another folder", folder.display());
        let place = |path: &str| if self.as_kubebench { post_job::path(path) } else { Some(path.into()) };
        let warnings = reader::download(&*results, &id, &folder, place).await?;
        warnings.iter().for_each(|warning| user::say(warning));
        if self.as_kubebench {
            post_job::make_result_folder(&folder)?;
        }
        user::say(&format!("the files of {id} are in {}", folder.display()));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Attach {
    #[command(flatten)]
    run: RunArgument,
    /// A JSON object of up to 1 MiB, or - for standard input
    #[arg(help_heading = None)]
    file: PathBuf,
    /// Print the whole result
    #[arg(long, help_heading = None)]
    json: bool,
}

impl Attach {
    pub async fn run(self) -> Result<()> {
        let content = crate::read_input(&self.file, trainmeter_proto::limits::ATTACHMENT_BYTES)?;
        let content = Secrets::of_this_process()
            .file(content)
            .with_context(|| format!("{} is not JSON", self.file.display()))?;
        let name = if self.file == std::path::Path::new("-") {
            "metrics.json".into()
        } else {
            self.file.file_name().unwrap_or_default().to_string_lossy()
        };
        let (results, id) = self.run.in_its_store().await?;
        let result = results
            .attach(&id, &name, content, &Default::default())
            .await
            .with_context(|| format!("cannot attach {}", self.file.display()))?;
        print_result(&result, Some(&results.locate(&id)), self.json)
    }
}
