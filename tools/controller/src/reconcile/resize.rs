//! Gives a running VM the sockets and the memory that its instance now has.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::Method;
use manifest::{VM_CONTAINER, Vm};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Reconciler;
use crate::cluster::path;
use crate::jobs::Publisher;
use crate::kinds::POD;
use crate::object::{Fields, Object};
use crate::{exec, pod};

/// An instance's conditions for its vCPUs and for its memory. Each is true while a change is being
/// made, and false if that has failed.
pub const HOT_CHANGES: [&str; 2] = ["HotVCPUChange", "HotMemoryChange"];
/// For the kubelet to grant the pod's new requests, and then for the guest to follow.
const TIMEOUT: Duration = Duration::from_secs(120);

impl Reconciler {
    pub(super) fn resize(&'static self, instance: &mut Object, pod: &Object) {
        let pending = Vec::from_iter(HOT_CHANGES.into_iter().filter(|kind| instance.is(kind)));
        // The guest has to do its part, so the change waits while it cannot.
        if pending.is_empty() || pod::is_migrating(instance) || instance.is("Paused") {
            return self.resizes.stop(&instance.key());
        }
        let id = format!("{} {}", pod.uid(), instance.at("/spec/domain"));
        let (wanted, pod) = (instance.clone(), pod.clone());
        let work = |outcome: Publisher<_>| async move {
            let resized = self.apply_size(&wanted, &pod).await;
            let resized =
                resized.map_err(|error| format!("the VM could not be resized: {error:#}"));
            if let Err(why) = &resized {
                self.cluster
                    .record(&wanted, true, "FailedResize", why)
                    .await;
            }
            outcome.publish(resized);
        };
        let outcome = self.resizes.poll(&self.queue, &instance.key(), id, work);
        for kind in pending {
            match &outcome {
                None => {}
                Some(Ok(())) => instance.remove_condition(kind),
                Some(Err(why)) => instance.set_condition(kind, false, "FailedResize", why),
            }
        }
    }

    /// The pod grows first, so that quotas and the node's capacity have their say.
    async fn apply_size(&self, instance: &Object, pod: &Object) -> Result<()> {
        let (vm, _) = Vm::from_object(instance, &[])?;
        let wanted = pod::render(instance, &vm, pod.name(), &self.options)?;
        let requests = pod::vm_container(&wanted, "/spec/containers").at("/resources/requests");
        let patch = json!({"spec": {"containers": [{"name": VM_CONTAINER, "resources": {"requests": requests}}]}});
        let path = format!("{}/resize", path(POD, &pod.key()));
        let resized = self.cluster.call(
            Method::PATCH,
            &path,
            "application/strategic-merge-patch+json",
            &patch,
        );
        let resized = resized.await.context("its pod cannot be resized")?;
        let granted = timeout(TIMEOUT, self.wait_for_requests(&resized)).await;
        granted.context("its node has no room")??;

        let config = &vm.machine().config;
        let sizes = [
            format!("--cpus={}", config.vcpu_count),
            format!("--memory={}M", config.mem_size_mib),
        ];
        let limit = format!("--timeout={}", TIMEOUT.as_secs());
        let mut command = vec!["resize", &limit];
        command.extend(
            HOT_CHANGES
                .iter()
                .zip(&sizes)
                .filter(|(kind, _)| instance.is(kind))
                .map(|(_, flag)| flag.as_str()),
        );
        let (key, limit) = (pod.key(), 3 * TIMEOUT);
        let done = timeout(
            limit,
            exec::husk_with_input(self.cluster, &key, &command, ""),
        )
        .await;
        done.context("the VM did not answer")?.map(drop)
    }

    async fn wait_for_requests(&self, resized: &Object) -> Result<()> {
        let wanted = pod::vm_container(resized, "/spec/containers").at("/resources/requests");
        loop {
            let Some(pod) = self.pods.get(&resized.key()) else {
                bail!("its pod has gone");
            };
            let granted =
                pod::vm_container(&pod, "/status/containerStatuses").at("/allocatedResources");
            if ["cpu", "memory"]
                .iter()
                .all(|name| granted[name] == wanted[name])
            {
                return Ok(());
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}
