//! The listings, each an `ArtifactList` that is written a page at a time.

use std::collections::VecDeque;
use std::io;

use axum::extract::State;
use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};
use protocol::wire::{ApiError, ArtifactPath, ListOptions, OpId};
use serde::{Deserialize, Serialize};
use server::Params;
use store::{Cursor, Item, Store, StoreError};

use super::{Files, query};

const PAGE_ENTRIES: usize = 500;

/// Gives the next entries of one key as JSON, and none at its end.
type Pages = Box<dyn FnMut(&Store) -> Result<Vec<String>, StoreError> + Send>;

/// A `ListOptions`, and what a gateway adds when it moves a run to another host.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ArtifactQuery {
    path: Option<ArtifactPath>,
    #[serde(rename = "hashes")]
    _hashes: Option<bool>,
    staged_for: Option<OpId>,
}

pub async fn artifacts(State(files): State<Files>, params: Params, uri: Uri) -> Result<Response, ApiError> {
    let (run, options) = (params.run()?, query::<ArtifactQuery>(&uri)?);
    let stored = |wants_files: bool| -> Pages {
        let mut cursor = Cursor::new(&run, options.path.as_ref());
        cursor.staged_for.clone_from(&options.staged_for);
        Box::new(move |store| {
            loop {
                let page = store.list(&mut cursor)?;
                let wanted = to_json(page.iter().filter(|item| matches!(item, Item::File(_)) == wants_files))?;
                if page.is_empty() || !wanted.is_empty() {
                    return Ok(wanted);
                }
            }
        })
    };
    Ok(send(files, stored(true), [("nodes", stored(false))].into()))
}

pub async fn state(State(files): State<Files>, params: Params, uri: Uri) -> Result<Response, ApiError> {
    let (run, options) = (params.run()?, query::<ListOptions>(&uri)?);
    let list = files.on_run(run, move |store, run| store.list_state(run, &options)).await?;
    let rest = [("unhashed", paged(list.unhashed)), ("nodes", paged(list.nodes)), ("skipped", paged(list.skipped))];
    Ok(send(files, paged(list.artifacts), rest.into()))
}

fn paged(entries: Vec<impl Serialize + Send + 'static>) -> Pages {
    let mut entries = entries.into_iter();
    Box::new(move |_| to_json(entries.by_ref().take(PAGE_ENTRIES)))
}

fn to_json(entries: impl Iterator<Item = impl Serialize>) -> Result<Vec<String>, StoreError> {
    entries.map(|entry| Ok(serde_json::to_string(&entry).map_err(io::Error::from)?)).collect()
}

/// Each key but `artifacts` is left out if it has no entries.
fn send(files: Files, artifacts: Pages, mut keys: VecDeque<(&'static str, Pages)>) -> Response {
    keys.push_front(("artifacts", artifacts));
    let (mut start, mut end, mut open_key) = (r#"{"artifacts":["#, "]}", None);
    let body = files.stream(move |store| {
        let start = std::mem::take(&mut start);
        while let Some((key, pages)) = keys.front_mut() {
            let page = pages(store)?.join(",");
            if page.is_empty() {
                keys.pop_front();
                continue;
            }
            let lead = match (open_key.replace(*key) == Some(*key), *key) {
                (true, _) => ",".to_owned(),
                (false, "artifacts") => String::new(),
                (false, key) => format!(r#"],"{key}":["#),
            };
            return Ok(format!("{start}{lead}{page}").into_bytes());
        }
        Ok(format!("{start}{}", std::mem::take(&mut end)).into_bytes())
    });
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}
