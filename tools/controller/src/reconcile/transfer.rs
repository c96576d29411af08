//! Has one pod send its guest to another, and finds out which of them has it in the end.
//!
//! The two pods need nobody once they have begun. So this only ever acts on what they say now, and
//! can start at any point of a migration.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Reconciler;
use crate::exec;
use crate::jobs::Publisher;
use crate::object::{Fields, Key, Object};
use crate::pod::{self, MIGRATION_STATE};
use crate::report::Report;

/// The port that KubeVirt's network policies already allow for migrations.
pub const PORT: u16 = 49152;
pub const BOTH_PODS_ENDED: &str = "both pods of the migration have ended";
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// How a migration has ended.
#[derive(Clone)]
pub enum Outcome {
    Moved,
    /// The target does not have the guest, and never will.
    Failed(String),
}

/// One migration that both its pods are there for.
struct Transfer {
    reconciler: &'static Reconciler,
    instance: Object,
    source: Key,
    target: Key,
    /// The `husk migrate` that we have started. It goes on in the pod if this is dropped.
    command: JoinSet<Result<()>>,
    /// What `husk migrate` said when it failed.
    error: Option<String>,
    /// Whether the source has been seen at this migration, so that a failure is not an earlier one's.
    has_begun: bool,
}

impl Reconciler {
    pub(super) fn migration_key(&self, uid: &str) -> String {
        self.keys.derive(&format!("migration {uid}"))
    }

    /// The outcome of the instance's migration, once there is one.
    pub(super) fn transfer(&'static self, instance: &Object) -> Option<Outcome> {
        let (key, state) = (instance.key(), instance.at(MIGRATION_STATE));
        let [source, target] =
            ["/sourcePod", "/targetPod"].map(|field| key.sibling(state.text(field)));
        let mut transfer = Transfer {
            reconciler: self,
            instance: instance.clone(),
            source,
            target,
            command: JoinSet::new(),
            error: None,
            has_begun: false,
        };
        let work = |outcome: Publisher<_>| async move {
            loop {
                match transfer.step().await {
                    Ok(Some(ended)) => return outcome.publish(ended),
                    Ok(None) => {}
                    Err(error) => eprintln!("migrating {}: {error:#}", transfer.instance.key()),
                }
                sleep(POLL_INTERVAL).await;
            }
        };
        self.transfers
            .poll(&self.queue, &key, state.text("/migrationUid").into(), work)
    }
}

impl Transfer {
    async fn step(&mut self) -> Result<Option<Outcome>> {
        let failed = |why: &str| Ok(Some(Outcome::Failed(why.into())));
        // Even on success the command may fail, since its container ends with the source.
        if let Some(Ok(Err(error))) = self.command.try_join_next() {
            self.error = Some(format!("{error:#}"));
        }
        // The source is asked first: what it says then cannot be newer than what the target says.
        let source = self.report(&self.source).await;
        let target = self.report(&self.target).await;
        let sending = source
            .as_ref()
            .ok()
            .and_then(Option::as_ref)
            .map_or(&Value::Null, Report::migration);
        if let Ok(Some(target)) = &target
            && target.migration()["phase"] == "completed"
        {
            if sending["phase"] == "unresolved" {
                self.run(&["stop", "--force"]).await?;
            }
            return Ok(Some(Outcome::Moved));
        }
        let is_cancelled = self.reconciler.wanted_migration(&self.instance).is_none();
        let is_target_gone = matches!(target, Ok(None));
        let is_target_waiting =
            matches!(&target, Ok(Some(target)) if target.migration()["phase"] == "waiting");
        let (phase, last_error) = (
            sending.text("/phase").to_owned(),
            sending.text("/error").to_owned(),
        );
        let is_sending = sending["direction"] == "send";
        self.has_begun |=
            is_sending && matches!(phase.as_str(), "waiting" | "precopy" | "switchover");
        match (source?, phase.as_str()) {
            (None, _) if is_target_gone => failed(BOTH_PODS_ENDED),
            (None, _) if is_target_waiting => failed("the VM has ended"),
            (None, _) | (_, "switchover") => Ok(None),
            (_, "completed") if is_sending => Ok(None),
            // The target may have written to the disks before it ended, so the source must not go on.
            (_, "unresolved") if is_target_gone => {
                self.run(&["stop", "--force"]).await.map(|()| None)
            }
            (_, "unresolved") => Ok(None),
            (_, "waiting" | "precopy") if is_cancelled => {
                self.run(&["migrate", "--cancel"]).await.map(|()| None)
            }
            (_, "waiting" | "precopy") => Ok(None),
            _ if is_cancelled => failed("it was cancelled"),
            _ if let Some(error) = &self.error => failed(error),
            (_, "failed" | "cancelled") if self.has_begun => failed(&last_error),
            _ if is_target_gone && last_error.is_empty() => failed("the target has ended"),
            _ if is_target_gone => failed(&last_error),
            _ if is_target_waiting && self.command.is_empty() => self.send().map(|()| None),
            _ => target.map(|_| None),
        }
    }

    /// `None` if the pod has ended.
    async fn report(&self, pod: &Key) -> Result<Option<Report>> {
        let found = self.reconciler.find_pod(&self.instance, &pod.name).await?;
        match found.filter(|pod| !pod::has_ended(pod)) {
            Some(_) => Report::fetch(self.reconciler.cluster, pod).await.map(Some),
            None => Ok(None),
        }
    }

    async fn run(&self, arguments: &[&str]) -> Result<()> {
        exec::husk(self.reconciler.cluster, &self.source, arguments)
            .await
            .map(drop)
    }

    fn send(&mut self) -> Result<()> {
        let state = self.instance.at(MIGRATION_STATE);
        let address =
            SocketAddr::new(state.text("/targetNodeAddress").parse::<IpAddr>()?, PORT).to_string();
        let key = self.reconciler.migration_key(state.text("/migrationUid"));
        let (cluster, source) = (self.reconciler.cluster, self.source.clone());
        self.command.spawn(async move {
            let command = ["migrate", &address, "--migration-key", "-"];
            exec::husk_with_input(cluster, &source, &command, &key)
                .await
                .map(drop)
        });
        Ok(())
    }
}
