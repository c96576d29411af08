//! The client, and the calls that most users of the API make.

use std::io::{self, BufRead, BufReader};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use spec::{Action, ActionType, Descriptors, Event, InstanceInfo, VmState, VmUpdate, WantedState};

use crate::error::Result;
use crate::request::Request;
use crate::response::Response;

/// The API of one VMM. It keeps no connection, so it is cheap to clone and any thread can use it.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    timeout: Option<Duration>,
    /// The hold that this client's requests claim to own.
    hold_id: Option<u64>,
}

impl Client {
    /// A client whose calls wait for as long as the VMM takes.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self {
            socket: socket.into(),
            timeout: None,
            hold_id: None,
        }
    }

    /// A client whose calls fail if any one read or write takes longer than `timeout`.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self.clone()
        }
    }

    pub(crate) fn with_hold(&self, hold_id: u64) -> Self {
        Self {
            hold_id: Some(hold_id),
            ..self.clone()
        }
    }

    /// Begins any request. `target` is a path, with a query if it has one.
    pub fn request(&self, method: &str, target: &str) -> Request<'_> {
        let request = Request::new(&self.socket, self.timeout, method, target);
        match self.hold_id {
            Some(id) => request.header(spec::HOLD_HEADER, id),
            None => request,
        }
    }

    pub fn get<T: DeserializeOwned>(&self, target: &str) -> Result<T> {
        self.request("GET", target).call()?.json()
    }

    pub fn put(&self, target: &str, body: &impl Serialize) -> Result<Response> {
        self.request("PUT", target).json(body)?.call()
    }

    pub fn patch(&self, target: &str, body: &impl Serialize) -> Result<()> {
        self.request("PATCH", target).json(body)?.call().map(drop)
    }

    pub fn delete(&self, target: &str, body: &impl Serialize) -> Result<()> {
        self.request("DELETE", target).json(body)?.call().map(drop)
    }

    /// `PUT /actions`
    pub fn action(&self, action_type: ActionType) -> Result<()> {
        self.put("/actions", &Action { action_type }).map(drop)
    }

    pub fn state(&self) -> Result<VmState> {
        Ok(self.get::<InstanceInfo>("/")?.state)
    }

    /// Pauses or resumes the VM.
    pub fn set_state(&self, state: WantedState) -> Result<()> {
        self.patch("/vm", &VmUpdate { state })
    }

    /// Passes descriptors to the VMM, which from now on uses them wherever it would open `name`.
    pub fn lend(&self, name: &str, descriptors: &[BorrowedFd]) -> Result<()> {
        self.request("PUT", "/descriptors")
            .json(&Descriptors { name: name.into() })?
            .descriptors(descriptors)
            .call()
            .map(drop)
    }

    /// Has the VMM close what was lent as `name`. A device that uses it keeps its own duplicate.
    pub fn close_lent(&self, name: &str) -> Result<()> {
        self.delete("/descriptors", &Descriptors { name: name.into() })
    }

    /// The recent events, then each new one, until the VMM ends or the timeout passes without one.
    pub fn events(&self) -> Result<impl Iterator<Item = Event> + use<>> {
        Ok(events_in(self.request("GET", "/events").call()?))
    }

    /// The recent events. Nothing marks their end, so it is taken to be the first `gap` without
    /// one. The timeout is for the first, which a busy host may be slow to send.
    pub fn recent_events(&self, gap: Duration) -> Result<impl Iterator<Item = Event> + use<>> {
        let response = self.request("GET", "/events").call()?;
        let socket = response.socket().try_clone()?;
        Ok(events_in(response).inspect(move |_| drop(socket.set_read_timeout(Some(gap)))))
    }

    /// A `PUT` that turns its connection into a stream of `protocol`.
    pub fn upgrade(
        &self,
        target: &str,
        protocol: &str,
        body: &impl Serialize,
    ) -> Result<BufReader<UnixStream>> {
        let request = self
            .request("PUT", target)
            .header("Connection", "Upgrade")
            .header("Upgrade", protocol);
        Ok(request.json(body)?.call()?.into_connection())
    }
}

fn events_in(response: Response) -> impl Iterator<Item = Event> {
    BufReader::new(response.body())
        .lines()
        .map_while(io::Result::ok)
        .filter_map(|line| serde_json::from_str(&line).ok())
}
