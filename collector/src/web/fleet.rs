//! `usage` and `nodes`, as a request asks for them.

use super::api::{Answer, download, json};
use super::{ListForm, WebApp};
use crate::access::{Caller, Refusal};
use crate::reader::fleet::Fleet;
use axum::extract::{Path, Query, State};
use trainmeter_analysis::fleet::usage::Usage;
use trainmeter_render::fleet as render;

impl WebApp {
    pub(super) async fn fleet(
        &self,
        form: &ListForm,
        keys: &[String],
        caller: &Caller,
    ) -> Result<Fleet, Refusal> {
        let query = form.except(&["format"]).query().map_err(Refusal::Invalid)?;
        Fleet::of(&*self.reader, &query, keys, caller).await
    }

    pub(super) async fn usage(&self, form: &ListForm, caller: &Caller) -> Result<Usage, Refusal> {
        let by = Some(form.list("by")).filter(|by| !by.is_empty()).unwrap_or(vec!["name".into()]);
        let prices = form.list("price").iter().map(|price| price.parse()).collect::<Result<_, _>>();
        let until =
            Some(form.get("until")).filter(|text| !text.is_empty()).map(trainmeter_model::since).transpose();
        let (prices, until) = (prices.map_err(Refusal::Invalid)?, until.map_err(Refusal::Invalid)?);
        self.fleet(&form.except(&["by", "price", "until"]), &by, caller).await?.usage(by, until, prices)
    }
}

fn answer<T: serde::Serialize>(
    form: &ListForm,
    name: &str,
    content: &T,
    csv: impl Fn(&T) -> String,
) -> Answer {
    match form.get("format") {
        "" | "json" => Ok(json(content)),
        "csv" => Ok(download(&format!("{name}.csv"), "text/csv; charset=utf-8", csv(content))),
        _ => Err(Refusal::Invalid("`format` is json or csv".into())),
    }
}

pub async fn usage(State(site): State<WebApp>, caller: Caller, Query(form): Query<ListForm>) -> Answer {
    answer(&form, "usage", &site.usage(&form, &caller).await?, render::usage_csv)
}

pub async fn nodes(State(site): State<WebApp>, caller: Caller, Query(form): Query<ListForm>) -> Answer {
    answer(&form, "nodes", &site.fleet(&form, &[], &caller).await?.nodes(), |nodes| {
        render::nodes_csv(&nodes.rows)
    })
}

pub async fn node(
    State(site): State<WebApp>,
    caller: Caller,
    Path(name): Path<String>,
    Query(form): Query<ListForm>,
) -> Answer {
    let node = site.fleet(&form, &[], &caller).await?.node(&name, &*site.reader).await?;
    answer(&form, &name, &node, render::node_csv)
}
