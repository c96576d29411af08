//! Brings about what each VM's objects ask for.
//!
//! A `VirtualMachine`, its instance, their pods and their migrations share one key, and so one
//! worker. Each write is waited for in the store, so every step sees what the one before it did.

mod hotplug;
mod instance;
mod migration;
mod observe;
mod resize;
mod storage;
mod template;
mod transfer;
mod vm;
mod vm_status;

use std::time::Duration;

use anyhow::{Result, anyhow};
use manifest::RenderOptions;
use serde_json::json;
use tokio::task::JoinSet;

use crate::cluster::{ApiError, Cluster};
use crate::jobs::Jobs;
use crate::keys::Keys;
use crate::kinds::{INSTANCE, MIGRATION, NODE, POD, VM};
use crate::object::{FINALIZER, Fields, Key, Object};
use crate::pod;
use crate::queue::Queue;
use crate::report::Report;
use crate::store::{Source, Store};

const WORKERS: usize = 16;
/// How often a VM is looked at while it waits for something that is not watched, such as a claim.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The leader's state.
pub struct Reconciler {
    cluster: &'static Cluster,
    options: RenderOptions,
    keys: Keys,
    queue: Queue,
    vms: Store,
    instances: Store,
    migrations: Store,
    pods: Store,
    nodes: Store,
    reports: Jobs<Report>,
    resizes: Jobs<Result<(), String>>,
    hotplugs: Jobs<hotplug::Plugged>,
    transfers: Jobs<transfer::Outcome>,
}

/// Why a VM cannot start, as a condition's reason and message.
struct Obstacle {
    reason: String,
    message: String,
}

impl Obstacle {
    fn new(reason: &str, message: impl ToString) -> Self {
        Self {
            reason: reason.into(),
            message: message.to_string(),
        }
    }

    /// Sorts out the API server's refusal to make something, as by a quota, from a passing failure.
    fn if_refused<T>(result: Result<T>) -> Result<Result<T, Self>> {
        match result {
            Err(error)
                if [400, 403, 422]
                    .iter()
                    .any(|code| ApiError::has_code(&error, *code)) =>
            {
                Ok(Err(Self::new("FailedCreate", error)))
            }
            other => other.map(Ok),
        }
    }
}

impl Reconciler {
    pub fn new(
        cluster: &'static Cluster,
        options: RenderOptions,
        keys: Keys,
        stall_timeout: Duration,
    ) -> Self {
        let all = |kind| Source {
            kind,
            label_selector: "",
            vm_name: Object::name,
            trim: |object| object,
        };
        let store = |source| Store::new(source, stall_timeout);
        Self {
            cluster,
            options,
            keys,
            queue: Queue::default(),
            vms: store(all(VM)),
            instances: store(all(INSTANCE)),
            migrations: store(Source {
                vm_name: |migration| migration.text("/spec/vmiName"),
                ..all(MIGRATION)
            }),
            pods: store(Source {
                label_selector: pod::POD_SELECTOR,
                vm_name: pod::instance_name,
                ..all(POD)
            }),
            nodes: store(Source {
                trim: |node| {
                    let is_lost = node
                        .condition("Ready")
                        .is_some_and(|ready| ready["status"] == "Unknown");
                    Object(json!({"isLost": is_lost}))
                },
                ..all(NODE)
            }),
            reports: Jobs::default(),
            resizes: Jobs::default(),
            hotplugs: Jobs::default(),
            transfers: Jobs::default(),
        }
    }

    fn stores(&self) -> [&Store; 5] {
        [
            &self.vms,
            &self.instances,
            &self.migrations,
            &self.pods,
            &self.nodes,
        ]
    }

    /// Fails if any watch has stalled, since then nothing that happens would be acted on.
    pub fn check_health(&self) -> Result<()> {
        self.stores().into_iter().try_for_each(Store::check_health)
    }

    /// Works until it is dropped, or one of its tasks has panicked.
    pub async fn run(&'static self) -> anyhow::Error {
        let mut tasks = JoinSet::new();
        for store in self.stores() {
            let changed = move |key| match store.kind() == NODE {
                true => self
                    .instances
                    .keys()
                    .into_iter()
                    .for_each(|key| self.queue.add(key)),
                false => self.queue.add(key),
            };
            tasks.spawn(async move { store.run(self.cluster, &changed).await });
        }
        for store in self.stores() {
            store.wait_until_listed().await;
        }
        for _ in 0..WORKERS {
            tasks.spawn(self.work());
        }
        anyhow!("a task has ended: {:?}", tasks.join_next().await)
    }

    /// The next leader starts them again.
    pub fn stop_jobs(&self) {
        self.reports.stop_all();
        self.resizes.stop_all();
        self.hotplugs.stop_all();
        self.transfers.stop_all();
    }

    async fn work(&'static self) {
        loop {
            let key = self.queue.take().await;
            let mut has_failed = false;
            // A failure of one part must not keep the others from being brought up to date.
            for outcome in [
                self.reconcile_vm(&key).await,
                self.reconcile_migrations(&key).await,
                self.reconcile_instance(&key).await,
                self.update_vm_status(&key).await,
            ] {
                has_failed |= outcome.is_err();
                // A conflict means only that someone else has written meanwhile.
                if let Some(error) = outcome
                    .err()
                    .filter(|error| !ApiError::has_code(error, 409))
                {
                    eprintln!("{key}: {error:#}");
                }
            }
            self.queue.finish(key, has_failed);
        }
    }

    async fn create(&self, store: &Store, object: &Object) -> Result<Object> {
        let created = self.cluster.create(store.kind(), object).await?;
        store.catch_up(&created).await.map(|()| created)
    }

    async fn update(&self, store: &Store, old: &Object, new: &Object) -> Result<()> {
        store
            .catch_up(&self.cluster.update(store.kind(), old, new).await?)
            .await
    }

    async fn update_status(&self, store: &Store, old: &Object, new: &Object) -> Result<()> {
        store
            .catch_up(&self.cluster.update_status(store.kind(), old, new).await?)
            .await
    }

    async fn delete(&self, store: &Store, object: &Object) -> Result<()> {
        if !object.is_deleting()
            && let Some(deleted) = self.cluster.delete(store.kind(), object, None).await?
        {
            store.catch_up(&deleted).await?;
        }
        Ok(())
    }

    /// Lets the deletion of an object finish.
    async fn release(&self, store: &Store, object: &Object) -> Result<()> {
        let mut released = object.clone();
        released.retain("/metadata/finalizers", |name| name != FINALIZER);
        crate::cluster::unless_code(404, self.update(store, object, &released).await).map(drop)
    }

    /// A pod of the instance. One that the store lacks may only have lost its label, and a guest
    /// that is wrongly taken to be gone would be started a second time. So the API server is asked.
    async fn find_pod(&'static self, instance: &Object, name: &str) -> Result<Option<Object>> {
        if let Some(pod) = self.pods.get(&instance.key().sibling(name)) {
            return Ok(Some(pod).filter(|pod| pod::belongs_to(pod, instance)));
        }
        let pod = pod::fetch(self.cluster, instance, name).await?;
        if pod.is_some() {
            self.poll(instance);
        }
        Ok(pod)
    }

    fn poll(&'static self, object: &Object) {
        self.queue.add_after(object.key(), POLL_INTERVAL);
    }

    fn is_on_lost_node(&self, pod: &Object) -> bool {
        let node = self.nodes.get(&Key::new("", pod.text("/spec/nodeName")));
        node.is_some_and(|node| node["isLost"] == true)
    }
}
