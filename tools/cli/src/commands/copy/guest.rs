//! The routes of the guest's agent that a copy uses.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use client::{AGENT_TIMEOUT, Client, Response, agent_route};
use protocol::api::FaultKind;

/// For a file whose own permissions are not known.
pub const DEFAULT_MODE: u32 = 0o644;

/// The file system of a guest.
pub struct Guest(pub Client);

impl Guest {
    pub fn read(&self, path: &str) -> Result<Response> {
        Ok(self.0.request("GET", &route("/files", path)).call()?)
    }

    pub fn read_archive(&self, path: &str) -> Result<Response> {
        Ok(self.0.request("GET", &route("/archive", path)).call()?)
    }

    /// Why `path` cannot be read as a file, if it cannot.
    pub fn probe(&self, path: &str) -> Option<FaultKind> {
        fault_kind(&self.read(path).err()?)
    }

    pub fn write(&self, path: &str, mode: u32, contents: impl Read) -> Result<()> {
        let target = format!("{}&mode={:o}", route("/files", path), mode & 0o777);
        self.0.request("PUT", &target).upload(contents)?;
        Ok(())
    }

    pub fn write_archive(&self, folder: &str, archive: impl Read) -> Result<()> {
        self.0
            .request("PUT", &route("/archive", folder))
            .upload(archive)?;
        Ok(())
    }
}

fn route(route: &str, path: &str) -> String {
    agent_route(route, AGENT_TIMEOUT, &[("path", path)])
}

/// A path as the agent's JSON can carry it.
pub fn utf8(path: &Path) -> Result<&str> {
    path.to_str()
        .with_context(|| format!("the agent's protocol cannot carry the name {path:?}"))
}

/// How the agent's route refused, if that is what `error` is.
pub fn fault_kind(error: &anyhow::Error) -> Option<FaultKind> {
    error.downcast_ref::<client::Error>()?.agent_kind()
}
