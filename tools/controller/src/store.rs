//! A copy of all the objects of one kind, which a watch keeps current.
//!
//! kube's own watcher hides bookmarks and reconnections, and so cannot tell a quiet watch from a
//! stalled one. Objects are kept as text, which takes a tenth of the memory of parsed JSON.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::pin::pin;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use kube::core::WatchEvent;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, plain_error};
use crate::kinds::Kind;
use crate::object::{Fields, Key, Object};

const PAGE_SIZE: usize = 100;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Which objects a [`Store`] has.
pub struct Source {
    pub kind: &'static Kind,
    pub label_selector: &'static str,
    /// The name of the VM that an object belongs to.
    pub vm_name: fn(&Object) -> &str,
    /// Drops what is of no use.
    pub trim: fn(Object) -> Object,
}

/// The objects of one [`Source`].
pub struct Store {
    source: Source,
    /// How long the watch may be silent, or behind, before it counts as stalled.
    stall_timeout: Duration,
    state: Mutex<State>,
    /// The `resourceVersion` that the copy has reached; 0 until the first list is whole.
    version: watch::Sender<u64>,
}

#[derive(Default)]
struct State {
    /// Each with the key of its VM.
    objects: HashMap<Key, (Key, Box<str>)>,
    by_vm: BTreeSet<(Key, String)>,
    /// `None` until the watch has been started.
    heard_at: Option<Instant>,
    /// The oldest write of ours that the watch has not shown yet.
    awaited: Option<(u64, Instant)>,
}

impl Store {
    pub fn new(source: Source, stall_timeout: Duration) -> Self {
        Self {
            source,
            stall_timeout,
            state: Mutex::default(),
            version: watch::Sender::new(0),
        }
    }

    pub fn kind(&self) -> &'static Kind {
        self.source.kind
    }

    pub fn get(&self, key: &Key) -> Option<Object> {
        let state = self.state.lock().unwrap();
        serde_json::from_str(&state.objects.get(key)?.1)
            .ok()
            .map(Object)
    }

    pub fn keys(&self) -> Vec<Key> {
        self.state.lock().unwrap().objects.keys().cloned().collect()
    }

    /// The objects that belong to one VM, oldest first.
    pub fn of_vm(&self, vm: &Key) -> Vec<Object> {
        let keys = {
            let state = self.state.lock().unwrap();
            let entries = state.by_vm.range((vm.clone(), String::new())..);
            Vec::from_iter(
                entries
                    .take_while(|(key, _)| key == vm)
                    .map(|(_, name)| vm.sibling(name)),
            )
        };
        let mut objects = Vec::from_iter(keys.iter().filter_map(|key| self.get(key)));
        objects.sort_by_key(|object| object.time("/metadata/creationTimestamp"));
        objects
    }

    pub async fn wait_until_listed(&self) {
        let _ = self
            .version
            .subscribe()
            .wait_for(|version| *version > 0)
            .await;
    }

    /// Waits until the copy has a write that we made, so that nothing is decided on older data.
    pub async fn catch_up(&self, written: &Object) -> Result<()> {
        let wanted = written.version();
        if *self.version.borrow() < wanted {
            self.state
                .lock()
                .unwrap()
                .awaited
                .get_or_insert((wanted, Instant::now()));
        }
        let mut versions = self.version.subscribe();
        let reached = timeout(
            self.stall_timeout,
            versions.wait_for(|version| *version >= wanted),
        );
        ensure!(
            reached.await.is_ok(),
            "the watch of {} is behind",
            self.kind().plural
        );
        Ok(())
    }

    /// Fails if the watch has stalled.
    pub fn check_health(&self) -> Result<()> {
        let (state, plural) = (self.state.lock().unwrap(), self.kind().plural);
        let is_late = |since: Instant| since.elapsed() > self.stall_timeout;
        ensure!(
            !state.heard_at.is_some_and(is_late),
            "the watch of {plural} is silent"
        );
        let is_behind = state.awaited.is_some_and(|(_, since)| is_late(since));
        ensure!(
            !is_behind,
            "the watch of {plural} does not show our own writes"
        );
        Ok(())
    }

    /// Lists and watches for ever. `changed` is told the VM of each object that has changed.
    pub async fn run(&self, cluster: &Cluster, changed: &(dyn Fn(Key) + Sync)) {
        self.state.lock().unwrap().heard_at = Some(Instant::now());
        loop {
            let mut outcome = self.list(cluster, changed).await;
            while outcome.is_ok() {
                outcome = self.watch(cluster, changed).await;
            }
            if let Err(error) = outcome {
                eprintln!("watching {}: {error:#}", self.kind().plural);
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    fn path(&self, query: std::fmt::Arguments) -> String {
        format!(
            "{}?labelSelector={}&{query}",
            self.kind().path(""),
            self.source.label_selector
        )
    }

    /// A list does not count as having heard from the watch, which may fail each time after it.
    async fn list(&self, cluster: &Cluster, changed: &(dyn Fn(Key) + Sync)) -> Result<()> {
        let mut gone = HashSet::<Key>::from_iter(self.keys());
        let mut token = String::new();
        loop {
            let path = self.path(format_args!("limit={PAGE_SIZE}&continue={token}"));
            let mut page = cluster.read(&path).await?;
            let items = page.get_mut("items").and_then(Value::as_array_mut);
            for item in items.map(std::mem::take).unwrap_or_default() {
                let object = Object(item);
                gone.remove(&object.key());
                self.replace(object.key(), Some(object), changed);
            }
            token = page.text("/metadata/continue").into();
            if token.is_empty() {
                gone.into_iter()
                    .for_each(|key| self.replace(key, None, changed));
                self.advance(page.version());
                return Ok(());
            }
        }
    }

    /// The server is asked to end each watch soon, so even a quiet one is heard from.
    async fn watch(&self, cluster: &Cluster, changed: &(dyn Fn(Key) + Sync)) -> Result<()> {
        let (seconds, version) = (
            (self.stall_timeout / 4).as_secs().max(1),
            *self.version.borrow(),
        );
        let query = self.path(format_args!(
            "watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={version}"
        ));
        let request = http::Request::get(query).body(Vec::new())?;
        let started = Instant::now();
        let follow = async {
            let events = cluster.client.request_events::<Value>(request).await;
            let mut events = pin!(events.map_err(plain_error)?);
            while let Some(event) = events.next().await.transpose().map_err(plain_error)? {
                let (object, is_there) = match event {
                    WatchEvent::Added(value) | WatchEvent::Modified(value) => (Object(value), true),
                    WatchEvent::Deleted(value) => (Object(value), false),
                    WatchEvent::Bookmark(mark) => {
                        self.advance(mark.metadata.resource_version.parse()?);
                        continue;
                    }
                    WatchEvent::Error(status) => bail!("{}", status.message),
                };
                let version = object.version();
                self.replace(object.key(), is_there.then_some(object), changed);
                self.advance(version);
                self.state.lock().unwrap().heard_at = Some(Instant::now());
            }
            Ok(())
        };
        let followed = timeout(Duration::from_secs(2 * seconds + 1), follow).await;
        followed.context("the API server did not end the watch in time")??;
        match started.elapsed().as_secs() >= seconds {
            true => self.state.lock().unwrap().heard_at = Some(Instant::now()),
            false => sleep(RETRY_INTERVAL).await,
        }
        Ok(())
    }

    fn advance(&self, version: u64) {
        self.state
            .lock()
            .unwrap()
            .awaited
            .take_if(|(wanted, _)| *wanted <= version);
        self.version.send_replace(version);
    }

    fn replace(&self, key: Key, object: Option<Object>, changed: &dyn Fn(Key)) {
        let new = object.map(|mut object| {
            object.set("/metadata/managedFields", Value::Null);
            // The items of a list of a built-in kind do not name it.
            let object = (self.source.trim)(Object::new(self.kind(), &key, object.0));
            (
                key.sibling((self.source.vm_name)(&object)),
                object.to_string().into_boxed_str(),
            )
        });
        let mut state = self.state.lock().unwrap();
        if state.objects.get(&key) == new.as_ref() {
            return;
        }
        let mut vms = Vec::new();
        if let Some((vm, _)) = state.objects.remove(&key) {
            state.by_vm.remove(&(vm.clone(), key.name.clone()));
            vms.push(vm);
        }
        if let Some((vm, text)) = new {
            state.by_vm.insert((vm.clone(), key.name.clone()));
            state.objects.insert(key, (vm.clone(), text));
            vms.push(vm);
        }
        drop(state);
        vms.into_iter().for_each(changed);
    }
}
