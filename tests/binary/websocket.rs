//! Responses over a WebSocket: its protocol, and the guards, limits and cancelling that it shares with HTTP.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};
use tungstenite::client::IntoClientRequest;
use tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};
use tungstenite::{Error, HandshakeError, Message, WebSocket};

use crate::dialect::{ROME, THOUGHT, agent, endless, frames};
use crate::harness::{PATIENCE, Server, eventually, with};
use crate::responses::{RESPONSES, said};

const GREETING: &str = "Hello, big world!";

pub struct Client(pub WebSocket<TcpStream>);

impl Client {
    pub fn open(server: &Server) -> Self {
        Self::open_with(server, &[]).unwrap()
    }

    /// A refusal gives its status.
    fn open_with(server: &Server, headers: &[(&'static str, &str)]) -> Result<Self, u16> {
        let mut request = format!("ws://{}{RESPONSES}", server.address).into_client_request().unwrap();
        for (name, value) in headers {
            request.headers_mut().insert(*name, value.parse().unwrap());
        }
        let socket = TcpStream::connect(&server.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        match tungstenite::client(request, socket) {
            Ok((socket, _)) => Ok(Self(socket)),
            Err(HandshakeError::Failure(Error::Http(response))) => Err(response.status().as_u16()),
            Err(error) => panic!("{error}"),
        }
    }

    fn send(&mut self, event: Value) {
        self.0.send(Message::text(event.to_string())).unwrap();
    }

    pub fn create(&mut self, fields: Value) {
        self.send(with(json!({"type": "response.create", "store": false}), fields));
    }

    pub fn next(&mut self) -> Value {
        serde_json::from_str(self.0.read().unwrap().to_text().unwrap()).unwrap()
    }

    /// The events up to the first whose type ends in one of `ends`.
    fn until(&mut self, ends: &[&str]) -> Vec<Value> {
        let mut events = vec![self.next()];
        while !ends.iter().any(|end| events.last().unwrap()["type"].as_str().unwrap().ends_with(end)) {
            events.push(self.next());
        }
        events
    }

    /// The next event that ends a response or refuses one.
    pub fn outcome(&mut self) -> Value {
        self.until(&["response.completed", "response.incomplete", "failed", "error"]).pop().unwrap()
    }

    pub fn ask(&mut self, fields: Value) -> Value {
        self.create(fields);
        let mut last = self.outcome();
        assert!(last["response"]["usage"].is_object(), "{last}");
        last["response"].take()
    }

    pub fn refusal(&mut self, fields: Value) -> Value {
        self.create(fields);
        self.outcome()["error"]["code"].take()
    }

    /// Starts a response and reads to its first text. Gives its id.
    fn begin(&mut self, fields: Value) -> Value {
        self.create(with(json!({"input": "Hi"}), fields));
        self.until(&["delta"])[0]["response"]["id"].take()
    }

    /// Sends only the header of a text frame.
    pub fn announce(&mut self, length: u64) {
        let header = FrameHeader { opcode: OpCode::Data(Data::Text), mask: Some([0; 4]), ..FrameHeader::default() };
        header.format(length, self.0.get_mut()).unwrap();
    }

    pub fn close_code(&mut self) -> CloseCode {
        match self.0.read().unwrap() {
            Message::Close(Some(frame)) => frame.code,
            other => panic!("{other:?}"),
        }
    }
}

pub fn text(response: &Value) -> &str {
    response["output"][0]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{response}"))
}

/// Noise follows from every token of its prompt, so equal replies show equal prompts.
fn seeded(fields: Value) -> Value {
    with(json!({"seed": 5, "max_output_tokens": 12, "ignore_eos": true}), fields)
}

#[test]
fn the_events_are_those_of_a_stream() {
    let server = agent(&[THOUGHT, "Wait.", ROME]);
    let request = json!({"input": "Hi", "tools": [{"type": "function", "name": "weather"}]});
    let gist = |events: Vec<Value>| {
        let mut gists = Vec::from_iter(events.iter().map(|it| json!([it["type"], it["output_index"], it["delta"]])));
        gists.dedup();
        gists
    };
    let streamed = frames(&server.post(RESPONSES, &with(request.clone(), json!({"stream": true}))).text);
    let mut client = Client::open(&server);
    for _ in 0..2 {
        client.create(request.clone());
        let events = client.until(&["response.completed"]);
        assert!(events.iter().enumerate().all(|(n, it)| it["sequence_number"] == n && it.get("stream_id").is_none()));
        assert_eq!(gist(events), gist(streamed.clone()));
    }
}

#[test]
fn a_response_that_is_not_stored_goes_on_from_its_id_on_that_connection_alone() {
    let server = Server::start(&["noise"]);
    let mut client = Client::open(&server);
    let warm = client.ask(json!({"generate": false, "input": [said("developer", "Be brief.")]}));
    assert_eq!((&warm["status"], &warm["output"]), (&json!("completed"), &json!([])));
    let first = client.ask(seeded(json!({"previous_response_id": warm["id"], "input": "Hi"})));
    let next = seeded(json!({"previous_response_id": first["id"], "input": "And?"}));

    assert_eq!(Client::open(&server).refusal(next.clone()), "previous_response_not_found");
    assert_eq!(server.post(RESPONSES, &next).json()["error"]["code"], "previous_response_not_found");
    let whole = [said("developer", "Be brief."), said("user", "Hi"), first["output"][0].clone(), said("user", "And?")];
    assert_eq!(text(&client.ask(next.clone())), text(&server.ask(RESPONSES, &seeded(json!({"input": whole})))));
    assert_eq!(client.refusal(next), "previous_response_not_found");
    assert_eq!(client.ask(json!({"generate": false, "input": []}))["status"], "completed");
}

#[test]
fn stored_responses_are_shared_with_http_until_they_are_deleted() {
    let server = Server::start(&["greeter"]);
    let mut client = Client::open(&server);
    let first = server.ask(RESPONSES, &json!({"input": "Hi"}));
    let second = client.ask(json!({"previous_response_id": first["id"], "input": "And?", "store": true}));
    let path = format!("{RESPONSES}/{}", second["id"].as_str().unwrap());
    assert_eq!(server.get(&format!("{path}/input_items"), &[]).json()["data"].as_array().unwrap().len(), 3);
    assert_eq!(server.send("DELETE", &path, &[], "").status, 200);
    let next = json!({"previous_response_id": second["id"], "input": "So?"});
    assert_eq!(client.refusal(next), "previous_response_not_found");
}

#[test]
fn a_lane_keeps_its_order_while_others_pass_it_and_fork_from_it() {
    let server = endless(&[]);
    let mut client = Client::open(&server);
    let short = |lane: &str| json!({"stream_id": lane, "input": "Hi", "max_output_tokens": 5});
    let root = client.ask(short("a"));
    let running = client.begin(json!({"stream_id": "a"}));
    client.create(json!({"stream_id": "a", "input": 7}));
    client.create(short("a"));
    client.create(with(short("b"), json!({"previous_response_id": root["id"]})));
    let fork = client.outcome();
    assert_eq!((&fork["stream_id"], text(&fork["response"])), (&json!("b"), GREETING));

    client.send(json!({"type": "response.interrupt", "response_id": running}));
    let [first, second, third] = [(); 3].map(|()| client.outcome());
    assert!([&first, &second, &third].iter().all(|event| event["stream_id"] == "a"));
    assert_eq!((&first["response"]["id"], &second["error"]["param"]), (&running, &json!("input")));
    assert_eq!(text(&third["response"]), GREETING);
}

#[test]
fn an_interrupted_response_drops_its_open_item_and_can_be_continued() {
    let server = endless(&[]);
    let (mut client, mut other) = (Client::open(&server), Client::open(&server));
    let id = client.begin(json!({}));
    let interrupt = json!({"type": "response.interrupt", "response_id": id, "mode": "discard_partial_items"});
    other.send(interrupt.clone());
    assert_eq!(other.next()["type"], "response.interrupt.failed");

    client.send(interrupt);
    let mut events = client.until(&["response.incomplete"]);
    events.retain(|event| event["delta"].is_null() && event["type"] != "response.in_progress");
    let types = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    assert_eq!(types, ["response.interrupt.accepted", "response.output_item.interrupted", "response.incomplete"]);
    let response = &events[2]["response"];
    assert_eq!((&response["incomplete_details"]["reason"], &response["output"]), (&json!("interrupted"), &json!([])));

    let next = client.ask(json!({"previous_response_id": id, "input": "No", "max_output_tokens": 1}));
    let whole = json!({"input": [said("user", "Hi"), said("user", "No")]});
    assert_eq!(next["usage"]["input_tokens"], server.ask("/v1/responses/input_tokens", &whole)["input_tokens"]);
}

#[test]
fn a_response_is_monitored_and_is_cancelled_by_its_id_or_by_hanging_up() {
    let server = endless(&["--max-streams", "1"]);
    let mut client = Client::open_with(&server, &[("user-agent", "tester")]).unwrap();
    let id = client.begin(json!({}));
    let listed = server.get("/admin/requests", &[]).text;
    assert!(listed.contains(&id.to_string()) && listed.contains("tester"), "{listed}");
    assert_eq!(server.send("POST", &format!("/v1/requests/{}/cancel", id.as_str().unwrap()), &[], "").status, 200);
    assert_eq!(client.outcome()["response"]["status"], "cancelled");
    server.wait_for_log("WS /v1/responses 200");

    client.begin(json!({}));
    drop(client);
    assert_eq!(text(&server.ask(RESPONSES, &json!({"input": "Hi", "max_output_tokens": 5}))), GREETING);
    server.wait_for_log("GET /v1/responses 101");
}

#[test]
fn the_handshake_passes_the_guards_and_each_key_keeps_its_responses() {
    let server = Server::start(&["greeter", "--inference-key", "one,two", "--allow-origin", "https://app.example"]);
    let key = ("authorization", "Bearer one");
    let refusal = |headers: &[_]| Client::open_with(&server, headers).err();
    assert_eq!([refusal(&[]), refusal(&[("authorization", "Bearer three")])], [Some(401); 2]);
    assert_eq!(refusal(&[key, ("origin", "https://other.example")]), Some(403));
    assert_eq!(refusal(&[key, ("origin", "https://app.example")]), None);
    assert_eq!(server.get(RESPONSES, &[key]).status, 426);

    let stored = Client::open_with(&server, &[key]).unwrap().ask(json!({"input": "Hi", "store": true}));
    let next = json!({"previous_response_id": stored["id"], "input": "And?"});
    let mut other = Client::open_with(&server, &[("x-api-key", "two")]).unwrap();
    assert_eq!(other.refusal(next.clone()), "previous_response_not_found");
    assert_eq!(text(&Client::open_with(&server, &[key]).unwrap().ask(next)), GREETING);
    assert_eq!(Client::open_with(&Server::start(&["greeter"]), &[("host", "other.example")]).err(), Some(403));
}

#[test]
fn a_bad_message_is_refused_and_the_connection_goes_on() {
    let server = Server::start(&["greeter", "--context", "64"]);
    let mut client = Client::open(&server);
    let create = |fields| with(json!({"type": "response.create", "input": "Hi"}), fields).to_string();
    for (message, status, code) in [
        ("{".into(), 400, "invalid_json"),
        (String::new(), 400, "invalid_json"),
        ("[".repeat(200), 400, "invalid_json"),
        (json!({"input": "Hi"}).to_string(), 400, "missing_required_parameter"),
        (create(json!({"type": "session.update"})), 400, "invalid_value"),
        (create(json!({"stream_id": ""})), 400, "invalid_stream_id"),
        (create(json!({"stream_id": "a b"})), 400, "invalid_stream_id"),
        (create(json!({"background": true})), 400, "unsupported_parameter"),
        (create(json!({"model": "other"})), 404, "model_not_found"),
        (create(json!({"model": "other", "generate": false})), 404, "model_not_found"),
    ] {
        client.0.send(Message::text(&message)).unwrap();
        let event = client.next();
        assert_eq!(json!([event["type"], event["status"], event["error"]["code"]]), json!(["error", status, code]));
    }
    assert!(server.get("/admin/requests", &[]).text.contains("invalid_stream_id"));

    client.create(json!({"input": "a".repeat(64)}));
    assert_eq!(client.outcome()["response"]["error"]["code"], "context_length_exceeded");
    client.send(json!({"type": "response.steer", "previous_response_id": "resp_1", "input": "Stop."}));
    assert_eq!(client.next()["steer"]["input"], "Stop.");
    assert_eq!(text(&client.ask(json!({"input": "Hi"}))), GREETING);
}

#[test]
fn a_connection_has_so_many_lanes_and_so_long_a_queue() {
    let server = endless(&[]);
    let mut client = Client::open(&server);
    let warm_up = |lane: usize| json!({"stream_id": lane.to_string(), "generate": false});
    (0..32).for_each(|lane| drop(client.ask(warm_up(lane))));
    assert_eq!(client.refusal(warm_up(32)), "websocket_stream_limit_reached");
    client.ask(warm_up(0));

    client.begin(json!({}));
    (1..64).for_each(|_| client.create(json!({"input": "Hi"})));
    assert_eq!(client.refusal(json!({"input": "Hi"})), "queue_full");
}

#[test]
fn a_message_may_come_in_pieces_with_pings_between_them() {
    let server = Server::start(&["greeter"]);
    let mut client = Client::open(&server);
    let message = json!({"type": "response.create", "input": "é", "user": "x".repeat(70_000)}).to_string();
    let (start, rest) = message.as_bytes().split_at(message.find('é').unwrap() + 1);
    let mut send = |bytes: &[u8], kind, is_final| {
        client.0.send(Message::Frame(Frame::message(bytes.to_vec(), OpCode::Data(kind), is_final))).unwrap();
        client.0.send(Message::Ping("there?".into())).unwrap();
        assert!(is_final || client.0.read().unwrap() == Message::Pong("there?".into()));
    };
    send(start, Data::Text, false);
    send(rest, Data::Continue, false);
    send(b"", Data::Continue, true);
    while !client.0.read().unwrap().to_text().unwrap().contains("response.completed") {}
    client.0.close(None).unwrap();
    while !client.0.read().unwrap().is_close() {}
}

#[test]
fn a_frame_that_is_broken_too_long_or_too_slow_ends_the_connection_with_its_cause() {
    let server = Server::start(&["greeter", "--client-timeout", "1"]);
    let end = |send: &dyn Fn(&mut Client)| {
        let mut client = Client::open(&server);
        send(&mut client);
        (client.next()["error"]["code"].as_str().unwrap().to_owned(), client.close_code())
    };
    let raw = |bytes: &'static [u8]| move |client: &mut Client| client.0.get_mut().write_all(bytes).unwrap();
    let (unmasked, not_utf8, long_ping) = (b"\x81\x02{}", b"\x81\x81\0\0\0\0\xff", b"\x89\xfe\xff\xff\0\0\0\0");
    assert_eq!(end(&raw(unmasked)), ("invalid_body".into(), CloseCode::Protocol));
    assert_eq!(end(&raw(not_utf8)), ("invalid_body".into(), CloseCode::Invalid));
    assert_eq!(end(&raw(long_ping)), ("invalid_body".into(), CloseCode::Protocol));
    assert_eq!(end(&|client| client.announce(u64::MAX)), ("request_too_large".into(), CloseCode::Size));

    let mut idle = Client::open(&server);
    assert_eq!(end(&|client| client.announce(10)), ("request_timeout".into(), CloseCode::Policy));
    assert_eq!(text(&idle.ask(json!({"input": "Hi"}))), GREETING);
}

#[test]
fn a_stopping_server_closes_idle_connections_and_lets_running_responses_end() {
    let mut server = endless(&[]);
    let (mut idle, mut busy) = (Client::open(&server), Client::open(&server));
    let id = busy.begin(json!({}));
    server.signal("TERM");
    assert_eq!(idle.close_code(), CloseCode::Away);
    eventually("the port to close", || TcpStream::connect(&server.address).err());
    assert_eq!(busy.refusal(json!({"input": "Hi"})), "shutting_down");
    busy.send(json!({"type": "response.interrupt", "response_id": id}));
    assert_eq!(busy.outcome()["response"]["id"], id);
    assert_eq!(busy.close_code(), CloseCode::Away);
    drop((idle, busy));
    assert!(server.exit_status().success());
}
