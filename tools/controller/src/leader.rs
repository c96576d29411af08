//! Leader election, by a Lease, under the same rules as client-go's.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::cluster::Cluster;
use crate::kinds::LEASE;
use crate::object::{Fields, Key, Object};

const DURATION: Duration = Duration::from_secs(30);
/// A leader that has not renewed for this long stops, well before another may take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(20);
const RENEW_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const HOLDER: &str = "/spec/holderIdentity";

/// This process's part in the election.
pub struct Election {
    pub cluster: &'static Cluster,
    pub lease: Key,
    pub identity: String,
}

impl Election {
    pub async fn win(&self) {
        let mut last_change = (0, Instant::now());
        loop {
            match self.try_to_win(&mut last_change).await {
                Ok(true) => return eprintln!("{} is the leader", self.identity),
                Ok(false) => {}
                Err(error) => eprintln!("electing a leader: {error:#}"),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// `last_change` has the lease's version, and when that was first seen. Only our own clock is
    /// used, so the nodes' clocks need not agree.
    async fn try_to_win(&self, last_change: &mut (u64, Instant)) -> Result<bool> {
        let Some(lease) = self.cluster.get(LEASE, &self.lease).await? else {
            let lease = self.held(&Object::new(LEASE, &self.lease, json!({})));
            return self.cluster.create(LEASE, &lease).await.map(|_| true);
        };
        if lease.version() != last_change.0 {
            *last_change = (lease.version(), Instant::now());
        }
        let seconds = lease.at("/spec/leaseDurationSeconds").as_u64().unwrap_or(0);
        if !lease.text(HOLDER).is_empty() && last_change.1.elapsed().as_secs() < seconds {
            return Ok(false);
        }
        self.cluster
            .update(LEASE, &lease, &self.held(&lease))
            .await
            .map(|_| true)
    }

    /// Renews the lease for as long as it can. The caller must stop working when this returns.
    pub async fn keep(&self) -> anyhow::Error {
        let mut renewed_at = Instant::now();
        loop {
            sleep(RENEW_INTERVAL).await;
            let started = Instant::now();
            let left = RENEW_DEADLINE.saturating_sub(renewed_at.elapsed());
            match timeout(left, self.change(|lease| self.held(lease))).await {
                Ok(Ok(())) if !left.is_zero() => renewed_at = started,
                Ok(Err(error)) if renewed_at.elapsed() + RENEW_INTERVAL < RENEW_DEADLINE => {
                    eprintln!("renewing the lease: {error:#}");
                }
                _ => return anyhow!("the lease was not renewed in time, so another may lead now"),
            }
        }
    }

    /// Lets another take over at once.
    pub async fn resign(&self) {
        let release = |lease: &Object| {
            let mut lease = lease.clone();
            lease.set(HOLDER, Value::Null);
            lease
        };
        // It may not be ours, and if it is, it runs out by itself.
        let _ = timeout(RENEW_INTERVAL, self.change(release)).await;
    }

    async fn change(&self, edit: impl Fn(&Object) -> Object) -> Result<()> {
        let lease = self.cluster.get(LEASE, &self.lease).await?;
        let lease = lease.ok_or_else(|| anyhow!("it has been deleted"))?;
        ensure!(lease.text(HOLDER) == self.identity, "another has it");
        self.cluster
            .update(LEASE, &lease, &edit(&lease))
            .await
            .map(drop)
    }

    fn held(&self, lease: &Object) -> Object {
        let mut lease = lease.clone();
        lease.set(HOLDER, self.identity.as_str());
        lease.set("/spec/leaseDurationSeconds", DURATION.as_secs());
        lease.set(
            "/spec/renewTime",
            humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
        );
        lease
    }
}
