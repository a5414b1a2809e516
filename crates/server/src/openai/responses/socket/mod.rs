//! Responses over a WebSocket. Each `response.create` is a request of its own, with its own log line, record and
//! permits, and its events are those of a stream. Ending the connection cancels all that runs on it.

mod events;
mod lanes;

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::stream::{BoxStream, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;
use tungstenite::protocol::frame::coding::CloseCode;

pub use self::events::ClientMessage;
use self::events::{ClientEvent, CreateEvent};
pub use self::lanes::{History, Lane, Lanes};
use super::request::{Purpose, Source};
use crate::admission::{Permit, PermitKind};
use crate::body::COPIES;
use crate::call::Call;
use crate::error::ApiError;
use crate::stream::Frames;
use crate::support::blocking;
use crate::websocket::{self, ReadError, Receiver, Sender, WebSocket};

/// How long a connection may have nothing to do, unless others wait for its memory. A user may think that long.
const LONGEST_IDLE: Duration = Duration::from_secs(3600);

/// Responses that one connection may have running or queued.
const MAX_TURNS: usize = 64;

/// `GET /v1/responses`.
pub async fn open(call: Call, request: Request) -> Result<Response, ApiError> {
    websocket::accept(call, &request, |call, socket| serve(call, socket).boxed())
}

struct Session<'a> {
    /// That of the handshake.
    call: Call,
    sender: Sender<'a>,
    lanes: Arc<Lanes>,
    slots: Arc<Semaphore>,
    draining: watch::Receiver<bool>,
}

/// A message that its lane answers in order. So is a refusal, or the client would take it for the running response's.
struct Turn {
    call: Call,
    lane: Arc<Lane>,
    event: Result<Box<CreateEvent>, ApiError>,
    _slot: OwnedSemaphorePermit,
}

async fn serve(call: Call, WebSocket { receiver, sender, mut draining }: WebSocket<'_>) {
    let admission = call.state.admission.clone();
    let slots = Arc::new(Semaphore::new(MAX_TURNS));
    let session = Session { call, sender, lanes: Arc::default(), slots, draining: draining.clone() };
    let reason = {
        let (mut reading, mut turns) = (pin!(session.next_turn(receiver)), FuturesUnordered::new());
        let (mut idle_since, mut forgotten_at) = (Instant::now(), Instant::now());
        loop {
            let is_idle = turns.is_empty();
            tokio::select! {
                read = &mut reading => {
                    let Ok((receiver, turn)) = read else { return };
                    turns.push(session.answer(turn));
                    reading.set(session.next_turn(receiver));
                }
                Some(written) = turns.next() => match written {
                    Ok(()) => idle_since = Instant::now(),
                    Err(_) => return,
                },
                () = admission.shortage_after(PermitKind::Connection, forgotten_at) => {
                    session.lanes.forget();
                    forgotten_at = Instant::now();
                }
                () = admission.clone().stall_timeout(PermitKind::Connection, idle_since, LONGEST_IDLE), if is_idle => {
                    break "the connection was idle";
                }
                () = draining.wait_for(|&is_draining| is_draining).map(drop), if is_idle => {
                    break "the server is shutting down";
                }
            }
        }
    };
    let _ = session.sender.close(CloseCode::Away, reason).await;
}

impl<'a> Session<'a> {
    /// Reads on to the next turn, and answers other messages at once. An error ends the connection.
    async fn next_turn(&self, mut receiver: Receiver<'a>) -> io::Result<(Receiver<'a>, Turn)> {
        loop {
            let (bytes, permit) = match receiver.next(&self.sender).await {
                Ok(message) => message,
                Err(error) => {
                    if let ReadError::Refused(error, code) = error {
                        self.refuse(&self.call.for_message(), None, &error).await?;
                        self.sender.close(code, error.code).await?;
                    }
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
            };
            if let Some(turn) = Box::pin(self.take(bytes, permit)).await? {
                return Ok((receiver, turn));
            }
        }
    }

    async fn take(&self, bytes: Bytes, permit: Permit) -> io::Result<Option<Turn>> {
        let call = self.call.for_message();
        let (name, event) = match call.parse(bytes, permit, ClientMessage::read).await {
            Ok(read) => read,
            Err(error) => return self.refuse(&call, None, &error).await.map(|()| None),
        };
        let event = match event {
            Ok(ClientEvent::Create(event)) => Ok(event),
            Ok(ClientEvent::Interrupt { response_id }) => {
                return self.interrupt(&call, response_id).await.map(|()| None);
            }
            Ok(ClientEvent::Steer(steer)) => return self.reply(&call, steer.failure()).await.map(|()| None),
            Err(error) => Err(error),
        };
        match self.enter(name.as_deref()) {
            Ok((lane, _slot)) => Ok(Some(Turn { call, lane, event, _slot })),
            Err(error) => self.refuse(&call, name.as_deref(), &error).await.map(|()| None),
        }
    }

    fn enter(&self, name: Option<&str>) -> Result<(Arc<Lane>, OwnedSemaphorePermit), ApiError> {
        if *self.draining.borrow() {
            return Err(ApiError::shutting_down());
        }
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| {
            let message = format!("this connection has {MAX_TURNS} responses running or queued; wait for one to end");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        Ok((self.lanes.named(name, &self.call.state.admission)?, slot))
    }

    async fn answer(&self, Turn { call, lane, event, _slot }: Turn) -> io::Result<()> {
        let _turn = lane.turn.lock().await;
        match Box::pin(self.start(call.clone(), &lane, event)).await {
            Ok(mut frames) => {
                count(&call, StatusCode::OK);
                while let Some(frames) = frames.next().await {
                    self.sender.send(frames.into_text()).await?;
                }
                Ok(())
            }
            Err(error) => self.refuse(&call, lane.name.as_deref(), &error).await,
        }
    }

    async fn start(
        &self,
        mut call: Call,
        lane: &Arc<Lane>,
        event: Result<Box<CreateEvent>, ApiError>,
    ) -> Result<BoxStream<'static, Frames>, ApiError> {
        let CreateEvent { generate, body } = *event?;
        let purpose = if generate == Some(false) { Purpose::WarmUp } else { Purpose::Reply };
        let previous = body.previous_response_id().and_then(|id| self.lanes.history(id));
        let source = Source { lane: Some(lane.clone()), previous, ..Source::new(&call, purpose) };
        let attempt = call.state.work(COPIES * call.memory.bytes(), move || super::attempt(body, source)).await??;
        let (mut ask, request) = super::parsed(&call, attempt).await?;
        let request = super::begin(&mut call, &mut ask, request).await?;
        lane.run(&request);
        super::events(call, ask, request).await
    }

    /// Ends a response of this connection's, which its lane may then go on from.
    async fn interrupt(&self, call: &Call, id: String) -> io::Result<()> {
        let Some(request) = self.lanes.running(&id) else {
            return self.reply(call, events::interrupt_failed(&id)).await;
        };
        self.reply(call, events::interrupt_accepted(&id, request.lane_name())).await?;
        request.is_interrupted.store(true, Ordering::Relaxed);
        let running = call.state.running.clone();
        let _ = blocking(move || running.cancel(&id)).await;
        Ok(())
    }

    async fn reply(&self, call: &Call, event: Value) -> io::Result<()> {
        count(call, StatusCode::OK);
        self.sender.send(event.to_string()).await
    }

    async fn refuse(&self, call: &Call, lane: Option<&str>, error: &ApiError) -> io::Result<()> {
        call.state.monitor.count_refusal(&call.log, call.conversation, error);
        call.log.failure(error);
        count(call, error.status);
        self.sender.send(events::error(error, lane).to_string()).await
    }
}

/// Logs and counts a message under the status that its request would have had.
fn count(call: &Call, status: StatusCode) {
    call.log.status(status);
    call.state.monitor.count_response(status);
}
