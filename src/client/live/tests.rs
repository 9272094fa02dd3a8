//! What a healthy daemon never does, from a scripted server: break off, lie, and leave a receipt out.

use std::collections::HashMap;

use axum::Router;
use axum::extract::Query;
use axum::routing::{get, post};
use protocol::verify::{Rule, link};
use protocol::wire::Digest;
use serde_json::{Value, json};

use super::*;
use crate::fixture::{dispatch, key, patched, receipt_after, result_for, sign, sign_receipt};
use crate::tests::served;

fn record(live: Value) -> Value {
    let silent =
        json!({"op": "open_sandbox", "stdout": "", "stdoutHash": Digest::of(""), "extensions": {"live": live}});
    sign(patched(result_for(&dispatch()), &silent), &key(1))
}

fn ndjson<'a>(lines: impl IntoIterator<Item = &'a Value>) -> String {
    lines.into_iter().map(|line| format!(" {line}\n")).collect()
}

/// An ended sandbox of two commands. Each answer has only one line of the second, which printed `pieces`.
async fn attached(pieces: [&str; 2], lists_receipts: bool) -> (Sandbox, tempfile::TempDir) {
    let opening = record(json!({"state": "open"}));
    let first = sign_receipt(receipt_after(&opening, &opening), &key(1));
    let second = sign_receipt(receipt_after(&opening, &first), &key(1));
    let result =
        record(json!({"state": "closed", "receipts": 2, "head": link(&second), "openingLink": link(&opening)}));
    let status = json!({"opening": opening, "result": result, "commands": []}).to_string();
    let [one, two] = pieces.map(|data| json!({"stream": "stdout", "data": data, "encoding": "utf8"}));
    let lines = [json!({"started": {"pid": 7}}), one, two, json!({"receipt": second})];
    let receipts = ndjson([&first, &second].into_iter().filter(|_| lists_receipts));
    let follow = async move |Query(query): Query<HashMap<String, usize>>| ndjson(lines.get(query["from"]));
    let router = Router::new()
        .route(routes::SANDBOX, get(async move || status))
        .route(routes::COMMAND, get(follow))
        .route(routes::RECEIPTS, get(async move || receipts))
        .route(routes::CLOSE, post(async move || result.to_string()));
    let (client, folder) = served(router).await;
    (client.attach("org_1", "run_1/op_1").await.unwrap(), folder)
}

fn broken_rule(error: Error) -> Rule {
    let Error::Evidence(rejection) = error else { panic!("{error}") };
    rejection.rule
}

#[tokio::test]
async fn a_job_reads_on_where_each_answer_broke_off_and_close_fetches_the_rest_of_the_chain() {
    let (sandbox, _folder) = attached(["4", "2\n"], true).await;
    let job = sandbox.job("command_2").await.unwrap();
    assert_eq!(job.pid(), Some(7));
    assert_eq!(tokio::spawn(job.wait()).await.unwrap().unwrap().stdout, b"42\n");
    tokio::spawn(async move { sandbox.close().await }).await.unwrap().unwrap();
}

#[tokio::test]
async fn other_output_another_commands_receipt_and_a_gap_in_the_chain_are_refused() {
    let (sandbox, _folder) = attached(["4", "3\n"], false).await;
    let ending = async |id| sandbox.job(id).await.unwrap().wait().await.unwrap_err();
    assert_eq!(broken_rule(ending("command_2").await), Rule::Content);
    assert_eq!(broken_rule(ending("command_1").await), Rule::Dispatch);
    assert_eq!(broken_rule(sandbox.close().await.unwrap_err()), Rule::Chain);
}

#[tokio::test]
async fn every_call_can_be_spawned_and_reports_a_refusal() {
    let (sandbox, folder) = attached(["", ""], true).await;
    let calls = async move {
        let files = sandbox.files();
        [
            sandbox.shell("true").await.is_err(),
            sandbox.python("1").await.is_err(),
            sandbox.connect(80).await.is_err(),
            sandbox.fork(1).await.is_err(),
            sandbox.stored().open(OpenOptions::default()).await.is_err(),
            sandbox.client().attach("org_1", "op_1").await.is_err(),
            files.upload(folder.path(), "a").await.is_err(),
            files.download("a", folder.path()).await.is_err(),
            files.write("a", "").await.is_err(),
            files.watch("a", true).await.is_err(),
        ]
    };
    assert_eq!(tokio::spawn(calls).await.unwrap(), [true; 10]);
}
