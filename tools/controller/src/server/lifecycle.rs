//! `start`, `stop`, `restart` and `migrate`. Each only writes down a wish, for the leader to act on.

use anyhow::Result;
use serde_json::{Value, json};
use subresources::Options;

use super::Server;
use super::guest::UNPAUSABLE;
use super::response::{Response, accepted, refusal};
use crate::kinds::{INSTANCE, MIGRATION, VM};
use crate::object::{Fields, Key, Object};
use crate::rules::{
    self, GRACE_PERIOD, REQUESTS, RunStrategy, START_PAUSED, start_request, stop_request,
};

const NOT_RUNNING: &str = "VM is not running";

impl Server {
    pub(super) async fn start_vm(&self, key: &Key, options: &Options) -> Result<Response> {
        let (vm, instance) = self.find_vm(key).await?;
        if options.paused == Some(true) && rules::dies_if_paused(vm.at("/spec/template/spec")) {
            return Err(refusal(403, UNPAUSABLE));
        }
        let strategy = RunStrategy::of(&vm);
        let is_stopping = |instance: &Object| {
            instance.is_deleting()
                || strategy == RunStrategy::Halted
                || vm.list(REQUESTS).contains(&stop_request(instance))
        };
        if instance
            .as_ref()
            .is_some_and(|instance| !instance.is_final() && !is_stopping(instance))
        {
            return Err(refusal(409, "VM is already running"));
        }
        match strategy {
            RunStrategy::Halted => self.set_running(&vm, true, options).await,
            RunStrategy::Once => Err(refusal(
                409,
                "a VM with the runStrategy Once cannot be started again",
            )),
            _ if strategy == RunStrategy::Always
                || vm.list(REQUESTS).contains(&start_request()) =>
            {
                Err(refusal(409, "VM is already starting"))
            }
            _ => {
                let requests = instance.iter().map(stop_request).chain([start_request()]);
                self.request(&vm, requests.collect(), options).await
            }
        }
    }

    pub(super) async fn stop_vm(&self, key: &Key, options: &Options) -> Result<Response> {
        let (vm, instance) = self.find_vm(key).await?;
        let live = instance.filter(|instance| !instance.is_final());
        self.shorten_grace_period(live.as_ref(), options).await?;
        match (RunStrategy::of(&vm), live) {
            (RunStrategy::Always | RunStrategy::Once, _) => {
                self.set_running(&vm, false, options).await
            }
            (RunStrategy::Halted, Some(_)) if options.grace_period.is_some() => Ok(accepted()),
            (RunStrategy::Halted, Some(_)) => Err(refusal(409, "VM is already stopping")),
            (_, Some(instance)) => {
                self.request(&vm, json!([stop_request(&instance)]), options)
                    .await
            }
            // It is about to start, or waits to after a crash.
            (_, None) if vm.has(REQUESTS) => self.request(&vm, Value::Null, options).await,
            (_, None) => Err(refusal(409, NOT_RUNNING)),
        }
    }

    pub(super) async fn restart_vm(&self, key: &Key, options: &Options) -> Result<Response> {
        let (vm, instance) = self.find_vm(key).await?;
        match (RunStrategy::of(&vm), instance) {
            (RunStrategy::Halted, _) | (_, None) => Err(refusal(409, NOT_RUNNING)),
            (RunStrategy::Once, _) => Err(refusal(
                409,
                "a VM with the runStrategy Once cannot be restarted",
            )),
            (_, Some(instance)) => {
                self.shorten_grace_period(Some(&instance), options).await?;
                self.request(
                    &vm,
                    json!([stop_request(&instance), start_request()]),
                    options,
                )
                .await
            }
        }
    }

    pub(super) async fn migrate_vm(&self, key: &Key, options: &Options) -> Result<Response> {
        let (_, instance) = self.find_vm(key).await?;
        let obstacle = rules::migration_obstacle(instance.as_ref());
        let Some(instance) = instance.filter(|_| obstacle.is_none()) else {
            return Err(refusal(409, obstacle.unwrap_or_default()));
        };
        if crate::pod::is_migrating(&instance) {
            return Err(refusal(409, "VM is already migrating"));
        }
        let mut migration = rules::new_migration(&instance, "kubevirt-migrate-vm-");
        migration.set(
            "/spec/addedNodeSelector",
            json!(options.added_node_selector),
        );
        if !options.is_dry_run() {
            self.cluster.create(MIGRATION, &migration).await?;
        }
        Ok(accepted())
    }

    async fn find_vm(&self, key: &Key) -> Result<(Object, Option<Object>)> {
        let vm = self.find(VM, key).await?;
        let instance = self.cluster.get(INSTANCE, key).await?;
        let instance = instance.filter(|instance| instance.is_controlled_by(&vm));
        Ok((vm, instance))
    }

    async fn set_running(
        &self,
        vm: &Object,
        is_running: bool,
        options: &Options,
    ) -> Result<Response> {
        let mut next = with_start_mode(vm, options);
        RunStrategy::set(&mut next, is_running);
        if !options.is_dry_run() {
            self.cluster.update(VM, vm, &next).await?;
        }
        Ok(accepted())
    }

    /// Replaces the VM's requests. Whoever asks by hand is not kept waiting by a back-off.
    async fn request(&self, vm: &Object, requests: Value, options: &Options) -> Result<Response> {
        if !options.is_dry_run() {
            let vm = self
                .cluster
                .update(VM, vm, &with_start_mode(vm, options))
                .await?;
            let mut next = vm.clone();
            next.set(REQUESTS, requests);
            next.set("/status/startFailure", Value::Null);
            self.cluster.update_status(VM, &vm, &next).await?;
        }
        Ok(accepted())
    }

    async fn shorten_grace_period(
        &self,
        instance: Option<&Object>,
        options: &Options,
    ) -> Result<()> {
        if let (Some(instance), Some(seconds), false) =
            (instance, options.grace_period, options.is_dry_run())
        {
            let mut next = instance.clone();
            next.set(GRACE_PERIOD, seconds.to_string());
            self.cluster.update(INSTANCE, instance, &next).await?;
        }
        Ok(())
    }
}

/// Every call sets this, so that an earlier `start --paused` cannot hold for a later start.
fn with_start_mode(vm: &Object, options: &Options) -> Object {
    let mut vm = vm.clone();
    vm.set(
        START_PAUSED,
        (options.paused == Some(true)).then_some("true"),
    );
    vm
}
