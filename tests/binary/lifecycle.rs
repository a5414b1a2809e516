//! Long requests, clients that leave or stall, the queue, the log, and stopping.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::harness::{CHAT, COMPLETIONS, Server, dalsegno, eventually, failure, hi, home, with};
use crate::models::CONTEXT;

/// A reply that goes on for longer than any test.
fn endless() -> Value {
    json!({"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": true, "stream": true})
}

/// A prompt that takes longer to read than any test.
fn endless_prefill(stream: bool) -> Value {
    json!({"prompt": vec![97; CONTEXT - 10], "stream": stream})
}

fn assert_serves(server: &Server) {
    assert_eq!(server.ask(COMPLETIONS, &json!({"prompt": "a"}))["choices"][0]["text"], "Hello, big world!");
}

#[test]
fn a_disconnect_frees_the_only_stream_in_mid_reply_and_in_mid_prefill() {
    let server = Server::start(&["greeter", "--max-streams", "1"]);
    server.open(COMPLETIONS, &endless()).read_to("Hello");
    assert_serves(&server);
    server.open(COMPLETIONS, &endless_prefill(true)).read_to(": keep-alive");
    assert_serves(&server);
}

#[test]
fn a_disconnect_cancels_an_unstreamed_request() {
    let server = Server::start(&["greeter", "--max-streams", "1"]);
    let client = server.open(COMPLETIONS, &endless_prefill(false));
    // A short request that waits long enough for a keep-alive shows that the long one holds the stream.
    let short = json!({"prompt": "a", "stream": true});
    let mut waiting = server.open(COMPLETIONS, &short);
    while waiting.read_to_any(&[": keep-alive", "Hello"]) == "Hello" {
        waiting = server.open(COMPLETIONS, &short);
    }
    drop(client);
    waiting.read_to("[DONE]");
    server.wait_for_log("disconnected");
}

#[test]
fn a_client_that_stops_reading_holds_nobody_up() {
    let server = Server::start(&["greeter", "--max-streams", "1"]);
    // Far more output than the sockets can buffer.
    let mut stalled = server.open(COMPLETIONS, &with(endless(), json!({"max_tokens": 200, "n": 64, "logprobs": 20})));
    stalled.read_to("200 OK");
    assert_serves(&server);
    stalled.read_to("[DONE]");
}

#[test]
fn a_full_queue_is_a_429_until_it_has_room_again() {
    let server = Server::start(&["greeter", "--max-streams", "1"]);
    let mut clients: Vec<_> = (0..8).map(|_| server.open(COMPLETIONS, &with(endless(), json!({"n": 128})))).collect();
    clients.iter_mut().for_each(|client| client.read_to("200 OK"));
    let response = server.post(CHAT, &hi(json!({})));
    assert_eq!((response.status, response.headers["retry-after"].as_bytes()), (429, &b"1"[..]));
    drop(clients);
    eventually("room", || (server.post(CHAT, &hi(json!({}))).status == 200).then_some(()));
}

#[test]
fn each_request_logs_one_line_without_its_text() {
    let server = Server::start(&["greeter"]);
    let secret = json!({"messages": [{"role": "user", "content": "private"}]});
    server.stream(CHAT, &secret);
    server.wait_for_log("model=greeter prompt=16 completion=6");
    server.post(CHAT, &with(secret, json!({"model": "private"})));
    let log = server.wait_for_log("error=model_not_found");
    assert_eq!(log.matches(CHAT).count(), 2, "{log}");
    assert!(!log.contains("private") && !log.contains("Hello"), "{log}");
}

#[test]
fn an_idle_server_stops_cleanly_on_either_signal() {
    for signal in ["INT", "TERM"] {
        let mut server = Server::start(&["greeter"]);
        let mut kept_open = server.open(CHAT, &hi(json!({"stream": true})));
        kept_open.read_to("[DONE]");
        server.signal(signal);
        assert!(server.exit_status().success());
    }
}

#[test]
fn a_second_signal_ends_running_replies_with_an_error() {
    let mut server = Server::start(&["greeter"]);
    let mut client = server.open(COMPLETIONS, &endless());
    client.read_to("Hello");
    server.signal("TERM");
    server.wait_for_log("stopping");
    server.signal("INT");
    client.read_to("shutting_down");
    assert!(server.exit_status().success());
}

#[test]
fn a_port_in_use_is_reported_before_any_model_is_looked_for() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let message = failure(dalsegno(home().path()).args(["serve", "./absent", "--port", &port]));
    assert!(message.contains(&format!("port {port} is in use")), "{message}");
}

#[test]
fn two_models_of_one_name_are_refused() {
    let message = failure(dalsegno(home().path()).args(["serve", "noise", "./noise", "--port", "0"]));
    assert!(message.contains("two models would be named `noise`"), "{message}");
}
