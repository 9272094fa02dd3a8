//! The parts of the API that no command uses, against a scripted server. The scenarios cover the rest.

use axum::Router;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use protocol::verify::TrustedKeys;
use protocol::wire::{ErrorCode, Readiness, Stream};
use serde_json::{Value, json};

use super::transport::Endpoint;
use super::*;
use crate::fixture::{self, denied, key, patched, public_pem, result_for, sign};

fn sent() -> Dispatch {
    Dispatch::parse(fixture::dispatch().to_string().as_bytes()).unwrap().dispatch
}

fn signed(patch: Value) -> Value {
    sign(patched(result_for(&fixture::dispatch()), &patch), &key(1))
}

/// A client of a server that gives every request this answer.
async fn answered(status: u16, kind: &'static str, body: String) -> (Client, tempfile::TempDir) {
    let answer = async move || (StatusCode::from_u16(status).unwrap(), [("content-type", kind)], body).into_response();
    served(Router::new().route(routes::OPS, post(answer.clone())).fallback(get(answer))).await
}

pub async fn served(router: Router) -> (Client, tempfile::TempDir) {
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
async fn output_past_the_cap_is_fetched_checked_and_then_removed() {
    let asked = patched(fixture::dispatch(), &json!({"args": {"onOutputCap": "store"}}));
    let rest = json!({"path": ".overflow/op_1/stdout", "bytes": 1, "hash": Digest::of([0xff]), "executable": false});
    let result = sign(patched(result_for(&asked), &json!({"artifacts": [rest]})), &key(1));
    let stored = Arc::new(parking_lot::Mutex::new(Some(vec![0xfe])));
    let (read, removed) = (stored.clone(), stored.clone());
    let gone = (StatusCode::NOT_FOUND, json!({"error": ApiError::new(ErrorCode::NotFound, "")}).to_string());
    let file = get(async move || read.lock().clone().ok_or(gone)).delete(async move || *removed.lock() = None);
    let router = Router::new().route(routes::OPS, post(async move || result.to_string())).fallback(file);
    let (client, _folder) = served(router).await;
    let asked = Dispatch::parse(asked.to_string().as_bytes()).unwrap().dispatch;
    assert!(matches!(client.dispatch(&asked).await, Err(Error::Protocol(_))));
    assert!(stored.lock().replace(vec![0xff]).is_some());
    let outcome = client.dispatch(&asked).await.unwrap();
    assert_eq!(outcome.stdout_data().unwrap().as_ref(), b"42\n\xff");
    assert!(outcome.artifacts.is_empty() && outcome.raw["stdout"] == "42\n");
    assert_eq!(client.dispatch(&asked).await.unwrap_err().code(), Some(&ErrorCode::ResultExpired));
}

#[tokio::test]
async fn only_a_limit_that_passes_is_waited_for() {
    let refused =
        || (StatusCode::TOO_MANY_REQUESTS, json!({"error": ApiError::new(ErrorCode::OrgLimit, "")}).to_string());
    let passing = || ([(header::RETRY_AFTER, "1")], refused()).into_response();
    let answers = vec![refused().into_response(), signed(json!({})).to_string().into_response(), passing(), passing()];
    let answers = Arc::new(parking_lot::Mutex::new(answers));
    let (client, _folder) = served(Router::new().fallback(async move || answers.lock().pop().unwrap())).await;
    assert_eq!(client.dispatch(&sent()).await.unwrap().stdout_text(), "42\n");
    assert_eq!(client.dispatch(&sent()).await.unwrap_err().code(), Some(&ErrorCode::OrgLimit));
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

#[tokio::test]
async fn a_transfer_can_be_spawned_and_names_what_it_cannot_find() {
    let (client, folder) = answered(200, "application/json", json!({"artifacts": []}).to_string()).await;
    let (files, absent) = (client.new_run("org").unwrap().files(), folder.path().join("absent"));
    let failures = tokio::spawn(async move {
        [files.upload_path(&absent, "a").await, files.download_path("a", &absent).await].map(Result::unwrap_err)
    });
    let [upload, download] = failures.await.unwrap();
    assert!(matches!(upload, Error::Io(error) if error.to_string().contains("/absent: No such file")));
    assert_eq!(download.code(), Some(&ErrorCode::NotFound));
}

#[tokio::test]
async fn a_path_arrives_as_it_was_escaped_and_a_redirect_is_not_followed() {
    let redirect = async |uri: http::Uri| (StatusCode::FOUND, [("location", "/elsewhere")], uri.to_string());
    let (client, _folder) = served(Router::new().fallback(redirect)).await;
    let route = format!("/{}", transport::escaped(&"%2e%2e/a\\b ?#é/...".parse().unwrap()));
    let answer = client.0.transport.send(client.request(Method::GET, &route), whole("")).await.unwrap();
    assert_eq!(answer.status(), StatusCode::FOUND);
    assert_eq!(read_whole(answer.into_body(), 100).await.unwrap(), "/%252e%252e/a%5Cb%20%3F%23%C3%A9/...");
}

#[tokio::test]
async fn only_a_request_that_found_no_listener_was_certainly_not_sent() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("socket");
    let transport = Transport::new(Endpoint::Unix(socket.clone()), None, None).unwrap();
    let failure = async || transport.send(transport.request(Method::POST, "/"), whole("{}")).await.unwrap_err();
    assert!(!failure().await.may_have_been_sent());

    let listener = tokio::net::UnixListener::bind(&socket).unwrap();
    let hang_up = async { listener.accept().await.unwrap().0.readable().await.unwrap() };
    assert!(tokio::join!(failure(), hang_up).0.may_have_been_sent());
}
