//! The lanes of one connection. Each remembers the conversation of its latest response, unless that was stored.
//!
//! Those conversations count as the connection's buffers, and are forgotten when others wait for that memory. The client
//! then hears `previous_response_not_found`, and sends the whole conversation again.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::timeout;

use crate::admission::{Admission, Permit, PermitKind};
use crate::error::ApiError;
use crate::openai::responses::request::Request;
use crate::openai::responses::store::ItemText;
use crate::support::lock;

/// Lanes beside the default one, as at OpenAI.
const MAX_NAMED: usize = 32;

/// How long a response's last event waits for room to remember it. Others give way after a second.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Lanes(Mutex<Vec<Arc<Lane>>>);

pub struct Lane {
    pub name: Option<String>,
    /// Held while a response runs. It is granted in order of arrival.
    pub turn: tokio::sync::Mutex<()>,
    running: Mutex<Weak<Request>>,
    latest: Mutex<Option<Arc<History>>>,
    admission: Arc<Admission>,
}

/// A conversation up to the end of a response's output.
pub struct History {
    id: String,
    pub items: Vec<ItemText>,
    /// Whether some of the items came from the store.
    pub draws_on_store: bool,
    _memory: Permit,
}

impl Lanes {
    /// The lane of that name, which is made if it is new.
    pub fn named(&self, name: Option<&str>, admission: &Arc<Admission>) -> Result<Arc<Lane>, ApiError> {
        let mut lanes = lock(&self.0);
        if let Some(lane) = lanes.iter().find(|lane| lane.name.as_deref() == name) {
            return Ok(lane.clone());
        }
        if name.is_some() && lanes.iter().filter(|lane| lane.name.is_some()).count() == MAX_NAMED {
            let problem =
                format!("is new, and this connection has {MAX_NAMED} already; use one of those, or connect again");
            return Err(ApiError::field("websocket_stream_limit_reached", "stream_id", problem));
        }
        let lane = Arc::new(Lane {
            name: name.map(String::from),
            turn: tokio::sync::Mutex::default(),
            running: Mutex::default(),
            latest: Mutex::default(),
            admission: admission.clone(),
        });
        lanes.push(lane.clone());
        Ok(lane)
    }

    pub fn running(&self, id: &str) -> Option<Arc<Request>> {
        lock(&self.0).iter().find_map(|lane| lock(&lane.running).upgrade().filter(|request| request.id == id))
    }

    /// Any lane may go on from the latest response of any other.
    pub fn history(&self, id: &str) -> Option<Arc<History>> {
        lock(&self.0).iter().find_map(|lane| lock(&lane.latest).clone().filter(|history| history.id == id))
    }

    pub fn forget(&self) {
        lock(&self.0).iter().for_each(|lane| lane.forget());
    }
}

impl Lane {
    pub fn run(&self, request: &Arc<Request>) {
        *lock(&self.running) = Arc::downgrade(request);
    }

    pub fn forget(&self) {
        *lock(&self.latest) = None;
    }

    /// Replaces what it remembers by the conversation of `request`, if there is room.
    pub async fn remember(&self, request: &Request, output: &[ItemText]) {
        self.forget();
        let bytes = request.items.iter().chain(output).map(ItemText::bytes).sum::<usize>() + size_of::<History>();
        if let Ok(Ok(_memory)) = timeout(LONGEST_WAIT, self.admission.reserve(PermitKind::Connection, bytes)).await {
            let (id, items) = (request.id.clone(), [&request.items[..], output].concat());
            *lock(&self.latest) =
                Some(Arc::new(History { id, items, draws_on_store: request.draws_on_store, _memory }));
        }
    }
}
