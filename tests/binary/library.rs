//! The public library.

use dalsegno::{Chat, Device, ErrorKind, Event, Finish, Model};
use serde_json::json;

use crate::harness::{CHAT, Server, content, hi, home};

fn load(name: &str) -> Model {
    Model::loader(home().path().join(name)).device(Device::Cpu).threads(1).context(64).load().unwrap()
}

#[test]
fn a_reply_streams_its_text_and_outlives_its_model() {
    let reply = load("greeter").chat(&Chat::new().user("Hi").stop(" world")).unwrap();
    let events: Vec<Event> = reply.map(Result::unwrap).collect();
    let [texts @ .., Event::End(summary)] = &events[..] else { panic!("{events:?}") };
    assert_eq!(texts, ["Hello", ",", " big"].map(|text| Event::Text(text.into())));
    assert_eq!((summary.finish, summary.prompt_tokens, summary.completion_tokens), (Finish::Stop, 11, 4));
}

#[test]
fn the_library_gives_the_servers_reply() {
    let chat = Chat::new().user("Hi").max_tokens(20).temperature(0.8).top_k(30).top_p(0.9);
    let reply = load("noise").chat(&chat).unwrap();
    let body = hi(json!({"max_tokens": 20, "temperature": 0.8, "top_k": 30, "top_p": 0.9, "seed": reply.seed()}));
    assert_eq!(reply.text().unwrap(), content(&Server::start(&["noise"]).ask(CHAT, &body)));
}

#[test]
fn errors_have_a_kind() {
    assert_eq!(Model::load(home().path().join("absent")).unwrap_err().kind(), ErrorKind::Load);
    let model = load("greeter");
    let kind = |chat: Chat| model.chat(&chat).unwrap_err().kind();
    assert_eq!(kind(Chat::new().user("Hi").top_p(2.0)), ErrorKind::InvalidRequest);
    assert_eq!(kind(Chat::new().user("a".repeat(64))), ErrorKind::ContextExceeded);
}
