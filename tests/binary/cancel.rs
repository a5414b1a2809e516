//! `POST /v1/requests/{id}/cancel`, and the gate of the admin routes.

use serde_json::{Value, json};

use crate::dialect::{DIALECTS, Dialect, endless, frames, id};
use crate::harness::{Connection, Response, Server, with};

const FORWARDING_HEADERS: [&str; 7] =
    ["Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via", "CF-Connecting-IP", "True-Client-IP"];

/// Each with a body that would be refused as bad, were it let through the gate.
const ADMIN_ROUTES: [(&str, &str, &str); 4] = [
    ("POST", "/v1/requests/none/cancel", ""),
    ("POST", "/api/pull", "{}"),
    ("DELETE", "/api/delete", "{}"),
    ("POST", "/api/generate", r#"{"model": "none", "keep_alive": 0}"#),
];

fn cancel(server: &Server, id: &str) -> Response {
    server.send("POST", &format!("/v1/requests/{id}/cancel"), &[], "")
}

/// Starts a stream and reads its first frame.
fn begin(server: &Server, dialect: Dialect, extra: Value) -> (Connection, Value) {
    let mut client = server.open(dialect.path(), &with(dialect.request("Hi", true), extra));
    let first = frames(&client.text_to("{")).remove(0);
    (client, first)
}

fn assert_cancelled(frames: &[Value]) {
    let paths = ["/choices/0/finish_reason", "/response/status", "/delta/stop_reason", "/done_reason"];
    let reason = frames.iter().rev().find_map(|frame| paths.iter().find_map(|path| frame.pointer(path)?.as_str()));
    assert_eq!(reason, Some("cancelled"), "{:?}", frames.last());
}

#[test]
fn a_running_reply_ends_as_cancelled_with_the_tokens_that_it_had() {
    let server = endless(&[]);
    for dialect in DIALECTS {
        let (mut client, first) = begin(&server, dialect, json!({}));
        let early = client.text_to("world");
        let response = cancel(&server, id(&first));
        assert_eq!((response.status, &response.json()["id"]), (200, &json!(id(&first))));

        let all = [vec![first.clone()], frames(&early), frames(&client.rest())].concat();
        assert_cancelled(&all);
        let got = dialect.gist(&all);
        let alone = dialect.limited(dialect.request("Hi", false), got.completion_tokens as usize);
        assert_eq!(got.text, dialect.ask(&server, &alone).text, "{dialect:?}");
        assert_eq!(cancel(&server, id(&first)).json()["error"]["code"], "request_not_found");
    }
}

#[test]
fn a_queued_reply_ends_as_cancelled_with_no_tokens() {
    let server = endless(&["--max-streams", "1"]);
    let (mut running, _) = begin(&server, Dialect::Chat, json!({}));
    running.read_to("Hello");
    for dialect in DIALECTS {
        let (client, first) = begin(&server, dialect, json!({}));
        assert_eq!(cancel(&server, id(&first)).status, 200);
        let rest = frames(&client.rest());
        assert_cancelled(&rest);
        let got = dialect.gist(&[vec![first], rest].concat());
        assert_eq!((got.text.as_str(), got.completion_tokens), ("", 0), "{dialect:?}");
    }
}

#[test]
fn cancelling_frees_every_choice_of_a_client_that_is_not_reading() {
    let server = endless(&["--max-streams", "1", "--client-timeout", "600"]);
    let (_stalled, first) = begin(&server, Dialect::Chat, json!({"n": 3, "logprobs": true, "top_logprobs": 20}));
    assert_eq!(cancel(&server, id(&first)).status, 200);
    assert_eq!(Dialect::Chat.ask(&server, &Dialect::Chat.limited(Dialect::Chat.request("Hi", false), 1)).text, "Hello");
}

#[test]
fn an_unknown_or_finished_id_is_not_found() {
    let server = Server::start(&["greeter"]);
    let finished = server.ask(Dialect::Chat.path(), &Dialect::Chat.request("Hi", false));
    for id in ["none", "%ff", id(&finished)] {
        let response = cancel(&server, id);
        assert_eq!((response.status, &response.json()["error"]["code"]), (404, &json!("request_not_found")), "{id}");
    }
}

#[test]
fn without_keys_a_forwarded_request_reaches_no_admin_route() {
    let server = endless(&[]);
    let (mut client, first) = begin(&server, Dialect::Chat, json!({}));
    let target = format!("/v1/requests/{}/cancel", id(&first));
    for (method, path, body) in ADMIN_ROUTES.into_iter().chain([("POST", target.as_str(), "")]) {
        for header in FORWARDING_HEADERS {
            let response = server.send(method, path, &[(header, "127.0.0.1")], body);
            assert!(response.status == 403 && response.text.contains("loopback_only"), "{path} {header}");
        }
    }
    client.read_to("Hello");
    assert_eq!(server.get("/v1/models", &[("via", "1.1 proxy")]).status, 200);
    assert_eq!(cancel(&server, id(&first)).status, 200);
}

#[test]
fn with_keys_an_admin_route_needs_an_admin_key_from_anywhere() {
    let keys = ["--api-key", "sesame-1", "--api-key", "sesame-2", "--inference-key", "sesame-3,sesame-4"];
    let server = Server::start(&[&["greeter"], &keys[..]].concat());
    for (method, path, body) in ADMIN_ROUTES {
        let status = |key| server.send(method, path, &[("x-api-key", key), ("via", "1.1 proxy")], body).status;
        assert_eq!([status("sesame"), status("sesame-3"), status("sesame-4")], [401, 403, 403], "{path}");
        assert!(matches!([status("sesame-1"), status("sesame-2")], [400, 400] | [404, 404]), "{path}");
    }
    let body = Dialect::Anthropic.request("Hi", false).to_string();
    assert_eq!(server.send("POST", "/v1/messages", &[("authorization", "Bearer sesame-4")], &body).status, 200);
    assert!(!server.wait_for_log("/v1/messages 200").contains("sesame"));
}
