//! WebSocket connections, within the limits of HTTP's: a message is admitted and timed as a body is.
//!
//! tungstenite checks the handshake and the frames. Its own stream, which axum wraps, takes memory for a frame as soon
//! as a header names it, and keeps the largest buffers that it has ever had. So headers are read here first, each
//! message is decoded by a context of its own, and the connection stays in the task that holds its permits.

use std::io::{self, Cursor, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Chain, ReadHalf, WriteHalf};
use tokio::sync::{Mutex, watch};
use tungstenite::handshake::server::create_response_with_body;
use tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};
use tungstenite::protocol::{CloseFrame, WebSocketConfig, WebSocketContext};
use tungstenite::{Error, Message};

use crate::admission::{Admission, Permit, PermitKind};
use crate::body::{self, Arrival};
use crate::call::Call;
use crate::error::ApiError;
use crate::socket::Socket;

/// Bytes in one read. The connection's permit covers two such buffers.
const READ_BYTES: usize = 4 << 10;

/// The longest payload of a ping, a pong or a close (RFC 6455, section 5.5).
const MAX_CONTROL: usize = 125;

/// What a message in several frames takes for each of its bytes: a buffer that doubles, and the frame being read.
const FRAGMENTED_COPIES: usize = 3;

/// Speaks a route's protocol until the connection is to end. The call is that of the handshake.
pub type Serve = for<'a> fn(Call, WebSocket<'a>) -> BoxFuture<'a, ()>;

/// In the extensions of a response that switches protocols.
#[derive(Clone)]
pub struct Upgrade {
    call: Call,
    serve: Serve,
}

pub struct WebSocket<'a> {
    pub receiver: Receiver<'a>,
    pub sender: Sender<'a>,
    /// Whether the server is stopping.
    pub draining: watch::Receiver<bool>,
}

/// Answers a handshake. On a 426, as when a proxy has dropped the upgrade, Codex turns to HTTP.
pub fn accept(call: Call, request: &Request, serve: Serve) -> Result<Response, ApiError> {
    let mut response = create_response_with_body(request, Body::empty).map_err(|error| {
        let message = format!("this route takes POST, or a GET that opens a WebSocket ({error})");
        ApiError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", message)
    })?;
    response.extensions_mut().insert(Upgrade { call, serve });
    Ok(response)
}

impl Upgrade {
    /// Takes the socket over from hyper, which has read `early` past the handshake.
    pub async fn serve(self, socket: Socket<'_>, early: Vec<u8>, draining: watch::Receiver<bool>) {
        let (reading, writing) = tokio::io::split(socket);
        let (admission, patience) = (self.call.state.admission.clone(), self.call.state.limits.client_timeout);
        let stream = BufReader::with_capacity(READ_BYTES, AsyncReadExt::chain(Cursor::new(early), reading));
        let receiver = Receiver { stream, admission: admission.clone(), patience };
        let sender = Sender { stream: Mutex::new(writing), admission };
        (self.serve)(self.call, WebSocket { receiver, sender, draining }).await;
    }
}

/// Why no more messages come.
pub enum ReadError {
    /// The client has closed the connection, or is gone.
    Closed,
    /// The client is to be told this, and the connection closed with that code.
    Refused(ApiError, CloseCode),
}

impl From<io::Error> for ReadError {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

impl From<ApiError> for ReadError {
    fn from(error: ApiError) -> Self {
        let code = match error.status {
            StatusCode::TOO_MANY_REQUESTS => CloseCode::Again,
            StatusCode::REQUEST_TIMEOUT => CloseCode::Policy,
            _ => CloseCode::Size,
        };
        Self::Refused(error, code)
    }
}

impl From<Error> for ReadError {
    fn from(error: Error) -> Self {
        let code = if matches!(error, Error::Utf8(_)) { CloseCode::Invalid } else { CloseCode::Protocol };
        let message = format!("the message could not be read: {error}");
        Self::Refused(ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", message), code)
    }
}

pub struct Receiver<'a> {
    stream: BufReader<Chain<Cursor<Vec<u8>>, ReadHalf<Socket<'a>>>>,
    admission: Arc<Admission>,
    patience: Duration,
}

/// A message whose first frame has begun.
struct PartialMessage {
    arrival: Arrival,
    /// What its frames' headers have stated so far, and how much of that has come.
    stated: usize,
    received: usize,
}

impl Receiver<'_> {
    /// The next text or binary message, with its permit. Pings and a close are answered through `sender`. Dropping the
    /// future loses the place in the stream.
    pub async fn next(&mut self, sender: &Sender<'_>) -> Result<(Bytes, Permit), ReadError> {
        let (mut decoder, mut partial) = (Decoder::new(), None);
        loop {
            match self.frame(&mut decoder, &mut partial).await? {
                Some(Message::Ping(payload)) => sender.write(Frame::pong(payload)).await?,
                Some(Message::Close(reason)) => {
                    sender.write(Frame::close(reason)).await?;
                    return Err(ReadError::Closed);
                }
                Some(message @ (Message::Text(_) | Message::Binary(_))) => {
                    let permit = partial.ok_or(ReadError::Closed)?.arrival.into_permit();
                    return Ok((message.into_data(), permit));
                }
                _ => {}
            }
        }
    }

    /// Reads one frame once there is room for it, and gives the message that it ends.
    async fn frame(
        &mut self,
        decoder: &mut Decoder,
        partial: &mut Option<PartialMessage>,
    ) -> Result<Option<Message>, ReadError> {
        let mut head = Vec::new();
        let (header, length) = loop {
            head.push(self.fill(partial.as_ref()).await?[0]);
            self.stream.consume(1);
            if let Some(parsed) = FrameHeader::parse(&mut Cursor::new(&head))? {
                break parsed;
            }
        };
        let mut rest = usize::try_from(length).unwrap_or(usize::MAX);
        let is_data = matches!(header.opcode, OpCode::Data(_));
        if is_data {
            let is_whole = header.is_final && partial.is_none();
            let message = partial.get_or_insert_with(|| PartialMessage {
                arrival: Arrival::new(&self.admission, self.patience),
                stated: 0,
                received: 0,
            });
            message.stated = message.stated.saturating_add(rest);
            body::check_length(message.stated)?;
            message.arrival.make_room(message.stated * if is_whole { 1 } else { FRAGMENTED_COPIES }).await?;
        } else if rest > MAX_CONTROL {
            return Err(Error::Protocol(tungstenite::error::ProtocolError::ControlFrameTooBig).into());
        }
        let mut message = decoder.feed(&head)?;
        while rest > 0 {
            let chunk = self.fill(partial.as_ref()).await?;
            let taken = chunk.len().min(rest);
            message = decoder.feed(&chunk[..taken])?;
            self.stream.consume(taken);
            rest -= taken;
            partial.iter_mut().filter(|_| is_data).for_each(|message| message.received += taken);
        }
        Ok(message)
    }

    /// At least one byte. Between messages a client may take its time.
    async fn fill(&mut self, partial: Option<&PartialMessage>) -> Result<&[u8], ReadError> {
        let bytes = match partial {
            Some(message) => message.arrival.in_time(message.received, self.stream.fill_buf()).await??,
            None => self.stream.fill_buf().await?,
        };
        if bytes.is_empty() { Err(ReadError::Closed) } else { Ok(bytes) }
    }
}

/// tungstenite's state for one message and the control frames around it.
struct Decoder(WebSocketContext);

impl Decoder {
    fn new() -> Self {
        let config =
            WebSocketConfig::default().read_buffer_size(READ_BYTES).max_frame_size(None).max_message_size(None);
        Self(WebSocketContext::new(tungstenite::protocol::Role::Server, Some(config)))
    }

    /// `bytes` end with a frame or within one.
    fn feed(&mut self, bytes: &[u8]) -> Result<Option<Message>, Error> {
        match self.0.read(&mut Available(bytes)) {
            Err(Error::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            message => message.map(Some),
        }
    }
}

/// The bytes that have come, as a socket that does not block. What is written to it is dropped.
struct Available<'a>(&'a [u8]);

impl Read for Available<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { Read::read(&mut self.0, into) }
    }
}

impl Write for Available<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes whole messages, in the order of the calls. A write fails once the client has stalled for too long.
pub struct Sender<'a> {
    stream: Mutex<WriteHalf<Socket<'a>>>,
    admission: Arc<Admission>,
}

impl Sender<'_> {
    /// Sends each line as a text message.
    pub async fn send(&self, lines: String) -> io::Result<()> {
        let (header, mut bytes) = (FrameHeader { opcode: OpCode::Data(Data::Text), ..Default::default() }, Vec::new());
        for line in lines.lines() {
            header.format(line.len() as u64, &mut bytes).map_err(io::Error::other)?;
            bytes.extend_from_slice(line.as_bytes());
        }
        drop(lines);
        self.write_all(bytes).await
    }

    /// Nothing may be sent after this.
    pub async fn close(&self, code: CloseCode, reason: &'static str) -> io::Result<()> {
        self.write(Frame::close(Some(CloseFrame { code, reason: reason.into() }))).await
    }

    async fn write(&self, frame: Frame) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame.format(&mut bytes).map_err(io::Error::other)?;
        self.write_all(bytes).await
    }

    async fn write_all(&self, bytes: Vec<u8>) -> io::Result<()> {
        let _memory = self.admission.charge(PermitKind::Request, bytes.len());
        self.stream.lock().await.write_all(&bytes).await
    }
}
