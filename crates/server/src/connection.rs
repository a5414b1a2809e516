//! Accepts connections and bounds what each may hold: time for its headers, time without reading, and buffers.
//!
//! Nothing is read of a connection until there is room for its buffers. Ending one drops its handler and its response,
//! and that cancels whatever they had started.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::ConnectInfo;
use axum::http::Uri;
use futures_util::TryFutureExt;
use hyper::body::{Frame, SizeHint};
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWrite;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::admission::{Admission, Permit, PermitKind};
use crate::descriptors::Budget;
use crate::limits::MAX_HEAD;
use crate::socket::{CONNECTION_BYTES, Patience, Socket};
use crate::support::lock;
use crate::websocket::Upgrade;

/// The task of a connection that waits to be read.
const SOCKET_BYTES: usize = 1 << 10;

/// The pause after a failed accept, such as for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The silence after which a client that was refused is taken to have sent everything.
const LINGER: Duration = Duration::from_secs(1);

/// The patience with a connection past the budget. It is short, since others wait to be accepted.
const SURPLUS_PATIENCE: Duration = Duration::from_millis(250);

/// Marks the one request of a connection past the budget.
#[derive(Clone, Copy)]
pub struct Surplus;

/// What serves a connection.
#[derive(Clone)]
pub struct Service {
    pub router: Router,
    pub admission: Arc<Admission>,
    /// How long a client may stall.
    pub patience: Duration,
    pub draining: watch::Receiver<bool>,
}

/// Serves until the service is draining, and then until the requests that had begun are answered.
pub async fn serve_all(listener: TcpListener, budget: Budget, mut service: Service) {
    let (mut served, mut refused) = (JoinSet::new(), JoinSet::new());
    loop {
        let has_room = served.len() < budget.served;
        let accept = async {
            let memory = service.admission.reserve(PermitKind::Socket, SOCKET_BYTES).await.ok()?;
            Some((listener.accept().await.ok()?, memory))
        };
        tokio::select! {
            biased;
            _ = service.draining.changed() => break,
            Some(_) = served.join_next() => {}
            Some(_) = refused.join_next() => {}
            accepted = accept, if has_room || refused.len() < budget.refused => match accepted {
                Some((client, memory)) if has_room => drop(served.spawn(service.clone().serve(client, None, memory))),
                Some((client, memory)) => {
                    let service = Service { patience: SURPLUS_PATIENCE, ..service.clone() };
                    refused.spawn(service.serve(client, Some(Surplus), memory));
                }
                None => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
    drop((listener, refused));
    while served.join_next().await.is_some() {}
}

impl Service {
    async fn serve(self, (mut stream, peer): (TcpStream, SocketAddr), surplus: Option<Surplus>, _socket: Permit) {
        let (mut draining, give_up) = (self.draining.clone(), || {
            self.admission.clone().stall_timeout(PermitKind::Socket, Instant::now(), self.patience)
        });
        let admitted = async {
            // An idle connection takes no buffers. `readable` would not do, since it holds for any new socket.
            let mut first_byte = [0];
            tokio::select! {
                biased;
                peeked = stream.peek(&mut first_byte) => peeked.ok()?,
                () = give_up() => return None,
            };
            self.admission.reserve(PermitKind::Connection, CONNECTION_BYTES).await.ok()
        };
        let buffers = tokio::select! {
            biased;
            buffers = admitted => buffers,
            _ = draining.changed() => None,
        };
        let Some(buffers) = buffers else { return };
        // Boxed, so that a task is small until now.
        Box::pin(self.answer(&mut stream, peer, surplus, buffers)).await;
        tokio::select! {
            () = discard(&mut stream) => {}
            () = give_up() => {}
            _ = draining.changed() => {}
        }
    }

    /// Answers requests until the connection ends, or serves the WebSocket that one of them opens.
    async fn answer(&self, stream: &mut TcpStream, peer: SocketAddr, surplus: Option<Surplus>, buffers: Permit) {
        // A delta is a small write, which must not wait for the last one to be acknowledged.
        let _ = stream.set_nodelay(true);
        let patience = Patience::new(self.admission.clone(), self.patience);
        let socket = Socket::new(stream, buffers, patience.clone());
        let (router, client) = (TowerToHyperService::new(self.router.clone()), patience.clone());
        let upgrade = Arc::new(Mutex::new(None::<Upgrade>));
        let accepted = upgrade.clone();
        let service = service_fn(move |mut request| {
            client.end_head();
            request.extensions_mut().insert(ConnectInfo(peer));
            if let Some(surplus) = surplus {
                request.extensions_mut().insert(surplus);
            }
            if let Some(uri) = without_stray_slashes(request.uri()) {
                *request.uri_mut() = uri;
            }
            let (admission, accepted) = (self.admission.clone(), accepted.clone());
            router.call(request).map_ok(move |mut response| {
                *lock(&accepted) = response.extensions_mut().remove();
                response.map(|body| Counted { body, admission })
            })
        });
        let mut http = http1::Builder::new();
        http.timer(patience.clone())
            .header_read_timeout(self.patience)
            .max_buf_size(MAX_HEAD)
            .keep_alive(surplus.is_none());
        let mut connection = http.serve_connection(TokioIo::new(socket), service);
        let mut draining = self.draining.clone();
        tokio::select! {
            _ = &mut connection => {}
            _ = draining.changed() => {
                Pin::new(&mut connection).graceful_shutdown();
                let _ = (&mut connection).await;
            }
        }
        let Some(upgrade) = lock(&upgrade).take() else { return };
        let http1::Parts { io, read_buf, .. } = connection.into_parts();
        let early = read_buf.to_vec();
        drop(read_buf);
        patience.end_head();
        Box::pin(upgrade.serve(io.into_inner(), early, draining)).await;
    }
}

/// Clients leave a slash at a path's end, or two where it joins their base URL. `None` if there is no such slash.
fn without_stray_slashes(uri: &Uri) -> Option<Uri> {
    let path = uri.path();
    if !path.contains("//") && (path == "/" || !path.ends_with('/')) {
        return None;
    }
    let segments: Vec<&str> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("/{}{query}", segments.join("/")).parse().ok()
}

/// Closing a socket with unread data resets it, and a client that is still sending then never sees its refusal.
async fn discard(stream: &mut TcpStream) {
    let _ = poll_fn(|context| Pin::new(&mut *stream).poll_shutdown(context)).await;
    while let Ok(Ok(())) = timeout(LINGER, stream.readable()).await {
        match stream.try_read(&mut [0; 16 << 10]) {
            Ok(1..) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return,
        }
        tokio::task::consume_budget().await;
    }
}

/// A response's body, whose bytes are counted until they have been written.
struct Counted {
    body: Body,
    admission: Arc<Admission>,
}

struct Unwritten {
    bytes: Bytes,
    _memory: Permit,
}

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for Counted {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(context);
        let count = |bytes: Bytes| {
            let _memory = self.admission.charge(PermitKind::Request, bytes.len());
            Bytes::from_owner(Unwritten { bytes, _memory })
        };
        frame.map_ok(|frame| frame.map_data(count))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
