//! Binds a run key to an id, so that all replicas agree on it.

use crate::access::Caller;
use crate::store::{Store, layout};
use anyhow::{Context, Result};
use trainmeter_proto::{Source, names};

pub async fn bind(store: &Store, source: &Source, caller: &Caller) -> Result<String> {
    if !names::is_indirect_key(&source.run_key) {
        return Ok(source.run_key.clone());
    }
    // The same key in two namespaces is two runs.
    let scope = caller.namespace.as_ref().map_or(String::new(), |namespace| format!("{namespace}/"));
    let path = format!("{}/{scope}{}", layout::RUN_KEYS, crate::sha256_of(source.run_key.as_bytes()));
    let id = loop {
        let id = crate::new_run_id(&source.run_name);
        // A sweep that starts a thousand runs in a minute would draw one twice. The marker claims it.
        if store.files(&id).await?.is_empty()
            && store.create(&layout::open_marker(&id), Default::default()).await?
        {
            break id;
        }
    };
    if store.create(&path, id.clone().into()).await? {
        return Ok(id);
    }
    let winner = store.get(&path).await?.with_context(|| format!("{path} cannot be read yet"))?;
    let winner = String::from_utf8_lossy(&winner).trim().to_owned();
    names::check_run_id(&winner).map_err(anyhow::Error::msg).with_context(|| format!("{path} is damaged"))?;
    // After a retried request, the winner may be ourselves.
    if winner != id {
        store.delete(&layout::open_marker(&id)).await?;
    }
    Ok(winner)
}
