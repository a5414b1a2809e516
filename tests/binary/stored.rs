//! Stored responses: going on from one, reading and deleting it, and who may.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::dialect::{agent, frames};
use crate::harness::{Server, home};
use crate::responses::{RESPONSES, assert_same_prompt, said};

fn path(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

fn serve(shared: &TempDir) -> Server {
    Server::start_in(home(), |command| command.arg("greeter").env("DALSEGNO_HOME", shared.path()))
}

#[test]
fn going_on_by_id_or_by_reference_gives_the_prompt_of_the_whole_history() {
    let server = agent(&[]);
    let first =
        server.ask(RESPONSES, &json!({"instructions": "Old", "input": "One", "max_output_tokens": 4, "seed": 1}));
    let next = json!({"previous_response_id": first["id"], "input": "Two", "max_output_tokens": 4, "seed": 2});
    let second = server.ask(RESPONSES, &next);
    let [a, b] = [&first, &second].map(|response| said("assistant", response["output"][0]["content"].clone()));
    let [one, two, three] = ["One", "Two", "Three"].map(|text| said("user", text));
    let chat = json!({"messages": [said("system", "New"), one, a, two, b, three]});

    let references = json!([one, {"type": "item_reference", "id": first["output"][0]["id"]}, two, {"id": second["output"][0]["id"]}, three]);
    assert_same_prompt(&server, json!({"instructions": "New", "input": references}), chat.clone());
    assert_eq!(server.send("DELETE", &path(&first), &[], "").json()["deleted"], true);
    let by_id = json!({"instructions": "New", "previous_response_id": second["id"], "input": [three]});
    assert_same_prompt(&server, by_id, chat);
    assert_eq!(server.post(RESPONSES, &next).json()["error"]["code"], "previous_response_not_found");
}

#[test]
fn a_response_is_stored_unless_asked_not_to_be_and_any_server_of_its_home_has_it() {
    let home = TempDir::new().unwrap();
    let (one, other) = (serve(&home), serve(&home));
    let unstored = one.ask(RESPONSES, &json!({"input": "Hi", "store": false}));
    assert!(!home.path().join("responses.sqlite3").exists());
    let streamed = frames(&one.post(RESPONSES, &json!({"input": "Hi", "stream": true})).text).pop().unwrap();
    let stored = &streamed["response"];
    assert_eq!(other.get(&path(stored), &[]).json(), *stored);
    drop((one, other));

    let later = serve(&home);
    assert_eq!(later.get(&path(stored), &[]).json(), *stored);
    let missing = later.get(&path(&unstored), &[]);
    assert_eq!((missing.status, &missing.json()["error"]["code"]), (404, &json!("response_not_found")));
}

#[test]
fn one_key_cannot_reach_the_responses_of_another() {
    let server = Server::start(&["greeter", "--api-key", "admin", "--inference-key", "guest"]);
    let send =
        |key, method, path: &str, body: Value| server.send(method, path, &[("x-api-key", key)], &body.to_string());
    let response = send("guest", "POST", RESPONSES, json!({"input": "Hi"})).json();
    let requests = [
        ("POST", RESPONSES.into(), json!({"previous_response_id": response["id"], "input": "Hi"}), 400),
        ("POST", RESPONSES.into(), json!({"input": [{"id": response["output"][0]["id"]}]}), 400),
        ("GET", path(&response), json!({}), 404),
        ("GET", path(&response) + "/input_items", json!({}), 404),
        ("DELETE", path(&response), json!({}), 404),
    ];
    for (method, path, body, refusal) in requests {
        let statuses = ["admin", "guest"].map(|key| send(key, method, &path, body.clone()).status);
        assert_eq!(statuses, [refusal, 200], "{method} {path}");
    }
}

#[test]
fn input_items_come_in_pages_newest_first() {
    let server = Server::start(&["greeter"]);
    let response = server.ask(RESPONSES, &json!({"input": (["a", "b", "a"].map(|text| said("user", text)))}));
    let list = |query: &str| server.get(&format!("{}/input_items?{query}", path(&response)), &[]).json();
    let (oldest_first, first) = (list("order=asc"), list("limit=2"));
    assert_eq!(oldest_first["data"][1]["content"], json!([{"type": "input_text", "text": "b"}]));
    assert_eq!(first["data"], json!([oldest_first["data"][2], oldest_first["data"][1]]));
    let second = list(&format!("limit=2&after={}", first["last_id"].as_str().unwrap()));
    assert_eq!(second["data"], json!([oldest_first["data"][0]]));
    assert_eq!([&first["has_more"], &second["has_more"]], [true, false]);
    for (query, param) in [("limit=0", "limit"), ("order=up", "order"), ("after=x", "after")] {
        assert_eq!(list(query)["error"]["param"], param);
    }
}

#[test]
fn a_store_that_cannot_be_written_does_not_cost_the_reply() {
    let home = home();
    fs::write(home.path().join("responses.sqlite3"), "This is not a database.").unwrap();
    let server = Server::start_in(home, |command| command.arg("greeter"));
    let response = server.ask(RESPONSES, &json!({"input": "Hi"}));
    assert_eq!([&response["status"], &response["store"]], [&json!("completed"), &json!(false)]);
    assert_eq!(server.get(&path(&response), &[]).json()["error"]["code"], "store_failed");
    server.wait_for_log("responses.sqlite3");
}
