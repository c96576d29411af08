//! Reads format 1, and turns it into components of version 1.
//!
//! That format is postcard, in which fields go by position. So the types here are copies of the
//! released ones, and must never change. Their field names are those of the components.

use std::collections::BTreeMap;
use std::ops::Range;

use devices::pci::PciAddress;
use devices::state::State;
use devices::virtio::transport::component_id;
use kvm_bindings::*;
use serde::{Deserialize, Serialize};

use super::{CONFIG, ConfigState};
use crate::error::{Context, Result};
use crate::topology::{DeviceAddress, Topology};

#[derive(Deserialize)]
struct Snapshot {
    config: String,
    pci: bool,
    layout: Layout,
    vm: Vm,
    vcpus: Vec<Vcpu>,
    serial: Serial,
    keyboard: Keyboard,
    rtc: Rtc,
    power: Power,
    pci_config: Option<PciConfig>,
    fw_cfg: Option<FwCfg>,
    devices: Vec<Device>,
}

#[derive(Serialize, Deserialize)]
struct Layout {
    ram: Vec<Range<u64>>,
    firmware: Option<Range<u64>>,
    hotplug: Option<Range<u64>>,
    files_start: u64,
    tables: Range<u64>,
}

#[derive(Serialize, Deserialize)]
struct Vm {
    /// The PMU was never turned off, so a guest on AMD may be using it.
    #[serde(skip_deserializing, default = "always")]
    has_pmu: bool,
    chips: [kvm_irqchip; 3],
    pit: kvm_pit_state2,
    clock_ns: u64,
    realtime_ns: u64,
}

fn always() -> bool {
    true
}

#[derive(Serialize, Deserialize)]
struct Vcpu {
    cpuid: Vec<kvm_cpuid_entry2>,
    tsc_khz: u32,
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

#[derive(Serialize, Deserialize)]
struct Serial {
    registers: [u8; 9],
    received: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Keyboard {
    control: u8,
    awaiting_data: Option<u8>,
    output: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Rtc {
    index: u8,
    cmos: Vec<u8>,
}

/// Every event went through the Generic Event Device, which is the component's default.
#[derive(Serialize, Deserialize)]
struct Power {
    events: u8,
    pm1_enable: u16,
}

#[derive(Serialize, Deserialize)]
struct PciConfig {
    address: u32,
}

#[derive(Serialize, Deserialize)]
struct FwCfg {
    items: BTreeMap<u16, Vec<u8>>,
    selected: u16,
    position: u64,
}

#[derive(Deserialize)]
struct Device {
    id: String,
    place: Place,
    transport: Transport,
    kind: Kind,
}

#[derive(Deserialize)]
enum Place {
    Mmio { base: u64, pin: u32 },
    Pci { slot: u8 },
}

/// No device had an INTx pin, which is the component's default.
#[derive(Deserialize)]
enum Transport {
    Mmio(Mmio),
    Pci(Pci),
}

#[derive(Serialize, Deserialize)]
struct Mmio {
    core: Core,
    interrupt_status: u32,
}

#[derive(Serialize, Deserialize)]
struct Pci {
    core: Core,
    config_space: Vec<u8>,
    msix: Msix,
    vectors: Vec<u16>,
}

#[derive(Serialize, Deserialize)]
struct Msix {
    table: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Core {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    queues: Vec<Queue>,
    failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Queue {
    size: u16,
    ready: bool,
    descriptors: u64,
    available: u64,
    used: u64,
    next_available: u16,
    next_used: u16,
}

#[derive(Deserialize)]
enum Kind {
    Balloon(Balloon),
    Block(Block),
    Console(Console),
    Mem(Mem),
    Net(Net),
    Pmem(Pmem),
    Rng,
    Vsock(Vsock),
}

#[derive(Serialize, Deserialize)]
struct Balloon {
    actual_pages: u32,
}

#[derive(Serialize, Deserialize)]
struct Block {
    sectors: u64,
    #[serde(skip_deserializing, default = "max_segment_len")]
    max_segment_len: u32,
}

fn max_segment_len() -> u32 {
    256 << 10
}

#[derive(Serialize, Deserialize)]
struct Console {
    outbox: Vec<Vec<u8>>,
    ports: Vec<(bool, bool)>,
}

#[derive(Serialize, Deserialize)]
struct Mem {
    requested: u64,
    plugged: Vec<bool>,
}

#[derive(Serialize, Deserialize)]
struct Net {
    active_pairs: u16,
}

#[derive(Serialize, Deserialize)]
struct Pmem {
    addresses: Range<u64>,
}

#[derive(Serialize, Deserialize)]
struct Vsock {
    next_host_port: u32,
}

pub fn migrate(payload: &[u8]) -> Result<State> {
    let old: Snapshot = postcard::from_bytes(payload).context("it is damaged")?;
    let (config, mut state) = (ConfigState { json: old.config }, State::default());
    state.put(CONFIG, &config);
    state.put_version("layout", 1, &old.layout);
    state.put_version("vm", 1, &old.vm);
    for (index, vcpu) in old.vcpus.iter().enumerate() {
        state.put_version(&format!("vcpu:{index}"), 1, vcpu);
    }
    state.put_version("serial", 1, &old.serial);
    state.put_version("i8042", 1, &old.keyboard);
    state.put_version("rtc", 1, &old.rtc);
    state.put_version("power", 1, &old.power);
    if let Some(pci_config) = &old.pci_config {
        state.put_version("pci-config", 1, pci_config);
    }
    if let Some(fw_cfg) = &old.fw_cfg {
        state.put_version("fw-cfg", 1, fw_cfg);
    }
    let mut topology = Topology::new(&config.parse()?, old.pci);
    for device in &old.devices {
        topology.assign(&device.id, device.address());
        device.migrate(&mut state);
    }
    state.put("topology", &topology);
    Ok(state)
}

impl Device {
    fn address(&self) -> DeviceAddress {
        match self.place {
            Place::Mmio { base, pin } => DeviceAddress::Mmio { base, pin },
            Place::Pci { slot } => DeviceAddress::Pci(PciAddress::on_root_bus(slot, 0)),
        }
    }

    fn migrate(&self, state: &mut State) {
        let id = &self.id;
        match &self.transport {
            Transport::Mmio(mmio) => state.put_version(&component_id(id), 1, mmio),
            Transport::Pci(pci) => state.put_version(&component_id(id), 1, pci),
        }
        match &self.kind {
            Kind::Balloon(balloon) => state.put_version(id, 1, balloon),
            Kind::Block(block) => state.put_version(id, 1, block),
            Kind::Console(console) => state.put_version(id, 1, console),
            Kind::Mem(mem) => state.put_version(id, 1, mem),
            Kind::Net(net) => state.put_version(id, 1, net),
            Kind::Pmem(pmem) => state.put_version(id, 1, pmem),
            Kind::Rng => {}
            Kind::Vsock(vsock) => state.put_version(id, 1, vsock),
        }
    }
}
