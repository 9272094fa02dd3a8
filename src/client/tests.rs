//! The parts of the API that no command uses, against a scripted server. The scenarios cover the rest.

use axum::Router;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use serde_json::{Value, json};

use super::transport::Endpoint;
use super::*;
use crate::verify::TrustedKeys;
use crate::verify::tests::fixture::{self, denied, key, patched, public_pem, result_for, sign};
use crate::wire::{ErrorCode, Readiness, Stream};

fn sent() -> Dispatch {
    Dispatch::parse(fixture::dispatch().to_string().as_bytes()).unwrap().dispatch
}

fn signed(patch: Value) -> Value {
    sign(patched(result_for(&fixture::dispatch()), &patch), &key(1))
}

/// A client of a server that gives every request this answer.
async fn answered(status: u16, kind: &'static str, body: String) -> (Client, tempfile::TempDir) {
    let answer = async move || (StatusCode::from_u16(status).unwrap(), [("content-type", kind)], body).into_response();
    let router = Router::new().route("/v1/sandbox/ops", post(answer.clone())).fallback(get(answer));
    let folder = tempfile::tempdir().unwrap();
    let listener = tokio::net::UnixListener::bind(folder.path().join("socket")).unwrap();
    tokio::spawn(async { axum::serve(listener, router).await });
    let builder = Client::builder().trusted_keys(TrustedKeys::from_pem(public_pem(&key(1))).unwrap());
    (builder.socket(folder.path().join("socket")).connect().await.unwrap(), folder)
}

async fn dispatched(status: u16, body: Value) -> Result<Outcome, Error> {
    let (client, _folder) = answered(status, "application/json", body.to_string()).await;
    client.dispatch(&sent()).await
}

#[tokio::test]
async fn each_status_has_its_own_error_from_a_supervisor_and_from_a_gateway() {
    let ended = |status, reason| signed(json!({"status": status, "reason": reason}));
    for through_gateway in [false, true] {
        let answer = async |result: Value| match through_gateway {
            true => {
                dispatched(502, json!({"error": {"code": "x", "message": "", "field": null}, "result": result})).await
            }
            false => dispatched(200, result).await,
        };
        assert!(matches!(answer(signed(denied())).await, Err(Error::Denied(_))));
        assert!(matches!(answer(ended("timeout", "timeout")).await, Err(Error::Timeout(_))));
        assert!(matches!(answer(ended("cancelled", "cancelled")).await, Err(Error::Cancelled(_))));
        assert!(matches!(answer(ended("error", "store_full")).await, Err(Error::Failed(_))));
        assert!(matches!(answer(patched(signed(denied()), &json!({"message": "x"}))).await, Err(Error::Evidence(_))));
    }
    assert_eq!(dispatched(200, signed(json!({"exitCode": 3}))).await.unwrap().exit_code, Some(3));
    let busy = dispatched(409, json!({"error": {"code": "run_busy", "message": "", "field": null}})).await;
    assert_eq!(busy.unwrap_err().code(), Some(&ErrorCode::RunBusy));
}

#[tokio::test]
async fn a_stream_yields_the_output_of_an_inline_result() {
    let (client, _folder) = answered(200, NDJSON, format!("\r\n{}", json!({"result": signed(json!({}))}))).await;
    let mut events = client.stream(&sent()).await.unwrap();
    assert!(matches!(events.next().await, Ok(Some(Event::Output(Stream::Stdout, bytes))) if bytes == b"42\n"));
    assert!(matches!(events.next().await, Ok(Some(Event::Finished(_)))));
    assert!(matches!(events.next().await, Ok(None)));
}

#[tokio::test]
async fn progress_takes_only_its_own_operations_result() {
    let status = json!({"id": "op_1", "state": "finished", "result": signed(denied())});
    let (client, _folder) = answered(200, "application/json", status.to_string()).await;
    let outcome = client.progress(&sent().key()).await.unwrap().outcome.unwrap();
    assert_eq!(outcome.to_string(), "denied (executable_not_allowed): list it");
    let another = OpKey::new(sent().run_key(), "op_2".parse().unwrap());
    assert!(matches!(client.progress(&another).await, Err(Error::Protocol(_))));
}

#[tokio::test]
async fn no_go_is_an_answer() {
    let body = json!({"status": "NO_GO", "proxyOnly": "NO_GO"}).to_string();
    let (client, _folder) = answered(503, "application/json", body).await;
    assert_eq!(client.health().await.unwrap().status, Readiness::NoGo);
}

#[test]
fn a_url_has_one_normal_form_and_no_credentials() {
    let normal = |url| Endpoint::from_url(url).map(|endpoint| endpoint.to_string());
    assert_eq!(normal("https://Gateway.example/sandbox/").unwrap(), "https://gateway.example:443/sandbox");
    assert_eq!(normal("http://[::1]:7400").unwrap(), "http://[::1]:7400");
    for url in ["gateway:7400", "ftp://a.example", "http://a.example:99999", "http://u:p@a.example", "http://a/?t=1"] {
        assert!(normal(url).is_err(), "{url}");
    }
}
