//! What a client sends on the socket, and the events that it may get beside those of a stream.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::ApiError;
use crate::openai::{ResponseBody, error_body};
use crate::wire::Deferred;

/// Characters in a lane's name, as at OpenAI.
const MAX_NAME: usize = 256;

#[derive(Deserialize, ToSchema)]
pub struct ClientMessage {
    /// Names a lane, with up to 256 letters, digits, `_`, `-` and `.`. A lane's responses run one after another, and
    /// their events repeat its name. Without it they take the default lane.
    stream_id: Option<String>,
    #[serde(rename = "..")]
    event: Deferred<ClientEvent>,
}

#[derive(Deserialize, ToSchema)]
pub enum ClientEvent {
    #[serde(rename = "type=response.create")]
    Create(Box<CreateEvent>),
    /// Ends a response that runs on this connection, without the item that it had begun.
    #[serde(rename = "type=response.interrupt")]
    Interrupt { response_id: String },
    #[serde(rename = "type=response.steer")]
    Steer(SteerEvent),
}

#[derive(Deserialize, ToSchema)]
pub struct CreateEvent {
    /// False gives a response without output, which a later one may name as `previous_response_id`.
    pub generate: Option<bool>,
    #[serde(rename = "..")]
    pub body: ResponseBody,
}

/// Always answered with `response.steer.failed`, which hands the input back.
#[derive(Deserialize, ToSchema)]
pub struct SteerEvent {
    previous_response_id: String,
    input: Value,
}

impl ClientMessage {
    /// The lane's name, and the event or what is wrong with it.
    pub fn read(self) -> Result<(Option<String>, Result<ClientEvent, ApiError>), ApiError> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        let is_valid = |name: &str| (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed);
        if !self.stream_id.as_deref().is_none_or(is_valid) {
            let problem = format!("must be 1 to {MAX_NAME} letters, digits, `_`, `-` or `.`");
            return Err(ApiError::field("invalid_stream_id", "stream_id", problem));
        }
        Ok((self.stream_id, self.event.read("")))
    }
}

impl SteerEvent {
    pub fn failure(self) -> Value {
        let message = "responses cannot be steered; send the input with the next `response.create`";
        json!({
            "type": "response.steer.failed",
            "sequence_number": 0,
            "error": {"type": "invalid_request_error", "code": "steering_not_supported", "message": message},
            "steer": {"previous_response_id": self.previous_response_id, "input": self.input},
        })
    }
}

pub fn interrupt_accepted(id: &str, lane: Option<&str>) -> Value {
    on_lane(json!({"type": "response.interrupt.accepted", "response_id": id}), lane)
}

pub fn interrupt_failed(id: &str) -> Value {
    let message = "no such response is running on this connection";
    let error = json!({"type": "invalid_request_error", "code": "response_not_found", "message": message});
    json!({"type": "response.interrupt.failed", "response_id": id, "error": error})
}

/// A refusal, with the status and the body that it has over HTTP.
pub fn error(error: &ApiError, lane: Option<&str>) -> Value {
    on_lane(json!({"type": "error", "status": error.status.as_u16(), "error": error.body(error_body)["error"]}), lane)
}

fn on_lane(mut event: Value, lane: Option<&str>) -> Value {
    if let Some(name) = lane {
        event["stream_id"] = name.into();
    }
    event
}
