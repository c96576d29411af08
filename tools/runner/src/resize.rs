//! Changes the number of vCPUs and the memory of a running VM.

use std::collections::BTreeSet;
use std::io::Read;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use client::{Client, agent_route};
use serde_json::json;
use spec::{ErrorKind, MachineConfig, MemoryHotplugStatus, MemoryHotplugUpdate, VmConfig};

use crate::facts::Setting;
use crate::registry::{State, Vm};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// What the VMM gets to answer in, however short the user's timeout is.
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const CPU_FOLDER: &str = "/sys/devices/system/cpu";
/// More than any list of CPUs takes.
const MAX_LIST_LEN: u64 = 4096;

/// The memory that the VM has now: what it booted with, and what the guest has plugged since.
pub fn memory_mib(api: &Client, config: &VmConfig) -> client::Result<u64> {
    let plugged = match config.memory_hotplug {
        Some(_) => hotplug_status(api)?.plugged_size_mib,
        None => 0,
    };
    Ok(config.machine.mem_size_mib + u64::from(plugged))
}

/// Asks the guest to plug or unplug memory until it has `size_mib`, and waits until it has.
///
/// Gives the new size, which is rounded up to whole blocks. After `timeout` the request stands, but
/// this fails.
pub fn resize_memory(vm: &Vm, size_mib: u64, timeout: Duration) -> Result<u64> {
    ensure_running(vm)?;
    let config: VmConfig = vm.api.get("/vm/config")?;
    let boot_mib = config.machine.mem_size_mib;
    let Some(hotplug) = config.memory_hotplug else {
        ensure!(
            size_mib == boot_mib,
            "the memory of {} is fixed at {boot_mib} MiB; start it with {}",
            vm.name,
            Setting::MaxMemory.name(vm)
        );
        return Ok(boot_mib);
    };
    let max_mib = boot_mib + u64::from(hotplug.total_size_mib);
    ensure!(
        (boot_mib..=max_mib).contains(&size_mib),
        "{} can have from {boot_mib} MiB, its {}, to {max_mib} MiB, its {}",
        vm.name,
        Setting::Memory.name(vm),
        Setting::MaxMemory.name(vm)
    );
    let requested_size_mib =
        ((size_mib - boot_mib) as u32).next_multiple_of(hotplug.block_size_mib);
    vm.api.patch(
        "/hotplug/memory",
        &MemoryHotplugUpdate { requested_size_mib },
    )?;

    let deadline = Instant::now() + timeout;
    loop {
        let plugged = hotplug_status(&vm.api)?.plugged_size_mib;
        let current_mib = boot_mib + u64::from(plugged);
        if plugged == requested_size_mib {
            return Ok(current_mib);
        }
        if Instant::now() >= deadline {
            let cause = match plugged < requested_size_mib {
                true => "it may lack the virtio_mem driver",
                false => "it may be using the rest",
            };
            bail!(
                "the guest was asked to have {size_mib} MiB, and has {current_mib} so far; {cause}"
            );
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// What became of a change of vCPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuResize {
    Done,
    /// vCPUs were added to a guest that has no agent, so they may still be offline.
    NotBroughtOnline,
}

/// Adds or removes vCPUs until the VM has `count`.
///
/// Linux leaves a new CPU offline unless a udev rule says otherwise, so if the guest has an agent,
/// this also brings the new ones online.
pub fn resize_cpus(vm: &Vm, count: u8, timeout: Duration) -> Result<CpuResize> {
    ensure_running(vm)?;
    let machine: MachineConfig = vm.api.get("/machine-config")?;
    let (name, current) = (&vm.name, machine.vcpu_count);
    let Some(max) = machine.max_vcpu_count else {
        ensure!(
            count == current,
            "the vCPUs of {name} are fixed at {current}; start it with {}",
            Setting::MaxCpus.name(vm)
        );
        return Ok(CpuResize::Done);
    };
    ensure!(
        count <= max,
        "{name} can have at most {max} vCPUs, its {}",
        Setting::MaxCpus.name(vm)
    );
    let deadline = Instant::now() + timeout;
    if count <= current {
        // For the same count, this withdraws any earlier request that the guest has not answered.
        return set_vcpu_count(&vm.api, count, deadline).map(|()| CpuResize::Done);
    }

    let guest = GuestCpus {
        api: &vm.api,
        timeout,
    };
    let present_before = guest.list("present");
    set_vcpu_count(&vm.api, count, deadline)?;
    let Ok(before) = present_before else {
        return Ok(CpuResize::NotBroughtOnline);
    };
    loop {
        match guest.bring_online(&before, usize::from(count - current)) {
            Ok(()) => return Ok(CpuResize::Done),
            Err(_) if Instant::now() < deadline => thread::sleep(POLL_INTERVAL),
            Err(error) => return Err(error.context("the vCPUs were added, but are not online")),
        }
    }
}

/// The VMM answers once the guest has given vCPUs up, or after a time of its own choosing. So the
/// request is cut short, or repeated, to fit the deadline.
fn set_vcpu_count(api: &Client, count: u8, deadline: Instant) -> Result<()> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let api = api.with_timeout(left.max(MIN_REQUEST_TIMEOUT));
        match api.patch("/machine-config", &json!({"vcpu_count": count})) {
            Err(client::Error::TimedOut) => {}
            Err(error) if error.kind() == Some(ErrorKind::TimedOut) => {}
            outcome => return Ok(outcome?),
        }
        ensure!(
            Instant::now() < deadline,
            "the guest has not given its vCPUs up in time; it may still do so"
        );
    }
}

/// The CPUs as a Linux guest sees them, through its agent.
struct GuestCpus<'a> {
    api: &'a Client,
    timeout: Duration,
}

impl GuestCpus<'_> {
    /// Fails unless the guest has noticed `added` CPUs beyond those of `before`, and they are
    /// online.
    fn bring_online(&self, before: &BTreeSet<u16>, added: usize) -> Result<()> {
        let new = &self.list("present")? - before;
        for cpu in &new - &self.list("online")? {
            let route = self.route(&format!("cpu{cpu}/online"));
            self.api.request("PUT", &route).upload(&b"1"[..])?;
        }
        ensure!(
            new.len() >= added,
            "the guest has noticed {} of {added}",
            new.len()
        );
        Ok(())
    }

    /// Reads one of the kernel's lists of CPUs, such as `present`.
    fn list(&self, name: &str) -> Result<BTreeSet<u16>> {
        let file = self.api.request("GET", &self.route(name)).call()?.body();
        let text = std::io::read_to_string(file.take(MAX_LIST_LEN))?;
        parse_cpu_list(&text).with_context(|| format!("the guest's list of CPUs is {text:?}"))
    }

    fn route(&self, file: &str) -> String {
        let path = format!("{CPU_FOLDER}/{file}");
        agent_route("/files", self.timeout, &[("path", &path)])
    }
}

/// Parses a list such as `0-3,6`.
fn parse_cpu_list(text: &str) -> Option<BTreeSet<u16>> {
    let mut cpus = BTreeSet::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u16>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

fn hotplug_status(api: &Client) -> client::Result<MemoryHotplugStatus> {
    api.get("/hotplug/memory")
}

/// The guest has to do its part, which it cannot while it is paused.
fn ensure_running(vm: &Vm) -> Result<()> {
    match vm.settled_state() {
        State::Running => Ok(()),
        state => Err(vm.wrong_state("resized", state)),
    }
}

#[test]
fn a_list_of_cpus_has_ranges_and_single_numbers() {
    assert_eq!(parse_cpu_list("0-2,6\n"), Some([0, 1, 2, 6].into()));
    assert_eq!(parse_cpu_list("0-x"), None);
}
