//! Keeps the guest's SSH keys and passwords as some folders have them, through its agent.
//!
//! The folders are a pod's Secrets, whose files the kubelet replaces when they change.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use client::{AGENT_TIMEOUT, Client, agent_route};
use manifest::Volumes;
use protocol::api::UserCredentials;

/// How often the folders are read, and a failure is tried again. A user may not exist until
/// cloud-init has made them.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// How often all is set again, in case the guest has changed it. KubeVirt does the same.
const RESYNC_INTERVAL: Duration = Duration::from_secs(300);

/// A folder of credentials.
#[derive(Clone, Debug)]
pub enum CredentialSource {
    /// Each file has public keys, which all these users get.
    SshKeys { folder: PathBuf, users: Vec<String> },
    /// Each file is named after a user, and has their password.
    Passwords { folder: PathBuf },
}

/// The handle to the thread that does the work. Dropping it ends the thread.
pub(crate) struct CredentialSync(Sender<()>);

impl CredentialSync {
    /// Starts no thread if there are no sources. Nothing is done until [`Self::resync`].
    pub fn start(sources: Vec<CredentialSource>, api: &Client) -> Self {
        let (sender, requests) = mpsc::channel();
        if !sources.is_empty() {
            let api = api.clone();
            thread::spawn(move || keep_in_step(&sources, &api, &requests));
        }
        Self(sender)
    }

    /// Has everything set now, as is needed whenever the guest's agent has started.
    pub fn resync(&self) {
        let _ = self.0.send(());
    }
}

/// The keys in a folder's files, of which each may have several.
pub(crate) fn public_keys(folder: &Path) -> io::Result<Vec<String>> {
    let mut keys = Vec::new();
    for bytes in Volumes::files(folder)?.values() {
        let text = String::from_utf8_lossy(bytes);
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        keys.extend(
            lines
                .filter(|line| !line.is_empty() && !line.starts_with('#'))
                .map(String::from),
        );
    }
    Ok(keys)
}

fn keep_in_step(sources: &[CredentialSource], api: &Client, requests: &Receiver<()>) {
    if requests.recv().is_err() {
        return;
    }
    let (mut applied, mut synced_at, mut last_error) = (Vec::new(), Instant::now(), None);
    loop {
        let error = apply(sources, api, &mut applied).err();
        let error = error.map(|error| format!("{error:#}"));
        match (&error, &last_error) {
            (Some(why), _) if error != last_error => {
                log::warn!("accessCredentials: {why}; this is tried again")
            }
            (None, Some(_)) => log::info!("accessCredentials are set"),
            _ => {}
        }
        last_error = error;
        match requests.recv_timeout(CHECK_INTERVAL) {
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) if synced_at.elapsed() < RESYNC_INTERVAL => {}
            _ => (applied, synced_at) = (Vec::new(), Instant::now()),
        }
    }
}

/// Sets what is not among `applied` yet. One user's failure does not keep the others out.
fn apply(
    sources: &[CredentialSource],
    api: &Client,
    applied: &mut Vec<UserCredentials>,
) -> Result<()> {
    let wanted = read(sources)?;
    applied.retain(|earlier| wanted.contains(earlier));
    let mut outcome = Ok(());
    for credentials in wanted {
        if applied.contains(&credentials) {
            continue;
        }
        let set = api.put(
            &agent_route("/credentials", AGENT_TIMEOUT, &[]),
            &credentials,
        );
        let set = set.with_context(|| format!("cannot set those of {:?}", credentials.user));
        outcome = outcome.and(set.map(|_| applied.push(credentials)));
    }
    outcome
}

fn read(sources: &[CredentialSource]) -> io::Result<Vec<UserCredentials>> {
    let mut by_user = BTreeMap::<String, UserCredentials>::new();
    for source in sources {
        match source {
            CredentialSource::SshKeys { folder, users } => {
                let keys = public_keys(folder)?;
                for user in users {
                    let all = &mut by_user.entry(user.clone()).or_default().ssh_keys;
                    all.get_or_insert_default().extend(keys.clone());
                }
            }
            CredentialSource::Passwords { folder } => {
                for (user, bytes) in Volumes::files(folder)? {
                    let password = String::from_utf8_lossy(&bytes).trim().to_owned();
                    // An empty one would let anyone in.
                    if !password.is_empty() {
                        by_user.entry(user).or_default().password = Some(password);
                    }
                }
            }
        }
    }
    let named = |(user, rest)| UserCredentials { user, ..rest };
    Ok(by_user.into_iter().map(named).collect())
}
