//! The flags that say how rows are printed.

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum RowFormat {
    Text,
    Json,
    Csv,
    Markdown,
}

#[derive(clap::Args)]
#[group(id = "formats", multiple = false)]
pub struct FormatFlags {
    #[arg(long, value_enum)]
    format: Option<RowFormat>,
    /// The same as --format json
    #[arg(long)]
    json: bool,
    /// The same as --format csv
    #[arg(long)]
    csv: bool,
    /// The same as --format markdown
    #[arg(long)]
    markdown: bool,
}

impl FormatFlags {
    pub fn get(&self) -> RowFormat {
        let short =
            [(self.json, RowFormat::Json), (self.csv, RowFormat::Csv), (self.markdown, RowFormat::Markdown)];
        self.format
            .or(short.into_iter().find_map(|(is_given, format)| is_given.then_some(format)))
            .unwrap_or(RowFormat::Text)
    }
}
