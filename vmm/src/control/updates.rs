//! What can be done to the devices of a VM that has started.

use std::os::unix::net::UnixStream;

use devices::event::Channel;
use devices::virtio::balloon::Balloon;
use devices::virtio::console::Console;
use devices::virtio::mem::Mem;
use devices::virtio::net::Net;
use devices::virtio::pmem::Pmem;
use devices::virtio::vsock::Vsock;
use spec::*;

use super::Control;
use crate::device_manager;
use crate::error::{Context, ErrorKind, Result, ensure};
use crate::machine::Machine;

/// A bucket that the update leaves out stays as it is.
pub(super) fn merge(limit: &mut Option<RateLimiter>, update: Option<RateLimiter>) {
    if let Some(update) = update {
        let old = limit.unwrap_or_default();
        *limit = Some(RateLimiter {
            bandwidth: update.bandwidth.or(old.bandwidth),
            ops: update.ops.or(old.ops),
        });
    }
}

impl Control {
    /// Changes a copy of the configuration, which is kept only if it is valid and `apply` succeeds.
    pub(super) fn update<T>(
        &mut self,
        change: impl FnOnce(&mut VmConfig) -> Result<T>,
        apply: impl FnOnce(&Self, &Machine, T) -> Result<()>,
    ) -> Result<()> {
        let (machine, mut config) = (self.machine()?, VmConfig::clone(&self.config));
        let changed = change(&mut config)?;
        config.validate()?;
        apply(self, machine, changed)?;
        self.set_config(config);
        Ok(())
    }

    pub fn update_interface(&mut self, update: NetworkInterfaceUpdate) -> Result<()> {
        let id = &update.iface_id;
        let change = |config: &mut VmConfig| {
            let net = config
                .network_interfaces
                .iter_mut()
                .find(|net| net.iface_id == *id);
            let net = net.context_as(
                ErrorKind::NotFound,
                format_args!("there is no interface {id:?}"),
            )?;
            merge(&mut net.rx_rate_limiter, update.rx_rate_limiter);
            merge(&mut net.tx_rate_limiter, update.tx_rate_limiter);
            Ok((net.rx_rate_limiter, net.tx_rate_limiter))
        };
        self.update(change, |_, machine, (rx, tx)| {
            machine
                .devices
                .with(&device_manager::net_id(id), |net: &mut Net| {
                    net.set_rate_limits(rx, tx)
                })
        })
    }

    pub fn update_pmem(&mut self, update: PmemUpdate) -> Result<()> {
        let id = &update.id;
        let change = |config: &mut VmConfig| {
            let pmem = config.pmem.iter_mut().find(|pmem| pmem.id == *id);
            let pmem = pmem.context_as(
                ErrorKind::NotFound,
                format_args!("there is no pmem device {id:?}"),
            )?;
            merge(&mut pmem.rate_limiter, update.rate_limiter);
            Ok(pmem.rate_limiter)
        };
        self.update(change, |_, machine, limit| {
            machine
                .devices
                .with(&device_manager::pmem_id(id), |pmem: &mut Pmem| {
                    pmem.set_rate_limit(limit)
                })
        })
    }

    pub fn update_balloon(&mut self, edit: impl FnOnce(&mut spec::Balloon)) -> Result<()> {
        let change = |config: &mut VmConfig| {
            let balloon = config
                .balloon
                .as_mut()
                .context_as(ErrorKind::NotFound, "the VM has no balloon")?;
            let had_statistics = balloon.stats_polling_interval_s != 0;
            edit(balloon);
            let same = had_statistics == (balloon.stats_polling_interval_s != 0);
            ensure!(
                same,
                "statistics cannot be turned on or off once the VM has started"
            );
            Ok(*balloon)
        };
        self.update(change, |_, machine, settings| {
            machine
                .devices
                .with(device_manager::BALLOON, |balloon: &mut Balloon| {
                    balloon.update(settings)
                })
        })
    }

    pub fn balloon_statistics(&self) -> Result<BalloonStats> {
        let balloon = self
            .config
            .balloon
            .context_as(ErrorKind::NotFound, "the VM has no balloon")?;
        ensure!(
            balloon.stats_polling_interval_s != 0,
            "statistics are off; set stats_polling_interval_s"
        );
        Ok(self
            .machine()?
            .devices
            .with(device_manager::BALLOON, |balloon: &mut Balloon| {
                balloon.statistics()
            })??)
    }

    pub fn request_memory(&self, size_mib: u32) -> Result<()> {
        Ok(self
            .machine()?
            .devices
            .with(device_manager::MEMORY_HOTPLUG, |mem: &mut Mem| {
                mem.request(size_mib)
            })??)
    }

    pub fn memory_hotplug_status(&self) -> Result<MemoryHotplugStatus> {
        self.machine()?
            .devices
            .with(device_manager::MEMORY_HOTPLUG, |mem: &mut Mem| mem.status())
    }

    pub fn press_power_button(&self) -> Result<()> {
        self.machine()
            .map(|machine| machine.board.press_power_button())
    }

    pub fn type_ctrl_alt_del(&self) -> Result<()> {
        self.machine()
            .map(|machine| machine.board.type_ctrl_alt_del())
    }

    pub(super) fn attach(&self, channel: Channel, stream: UnixStream) -> Result<()> {
        let devices = &self.machine()?.devices;
        match channel {
            Channel::Vsock(port) => devices.with(device_manager::VSOCK, |vsock: &mut Vsock| {
                vsock.connect(port, stream)
            }),
            Channel::Port(name) => devices
                .with(device_manager::CONSOLE, |console: &mut Console| {
                    console.attach(name, stream)
                }),
        }
    }
}
