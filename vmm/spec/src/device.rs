//! Devices other than drives.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::is_default;

/// A virtio-net device, on a tap of the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkInterface {
    pub iface_id: String,
    pub host_dev_name: String,
    pub guest_mac: Option<MacAddress>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mtu: Option<u16>,
    pub rx_rate_limiter: Option<RateLimiter>,
    pub tx_rate_limiter: Option<RateLimiter>,
    /// Move packets in the host kernel.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vhost_net: bool,
    /// More than one needs a multi-queue tap.
    #[serde(default, skip_serializing_if = "is_default")]
    pub num_queue_pairs: Option<u16>,
}

/// An Ethernet address, written as six hexadecimal pairs with colons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct MacAddress(pub [u8; 6]);

impl TryFrom<String> for MacAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let octet = |digits: &str| {
            let well_formed = digits.len() == 2 && !digits.starts_with('+');
            u8::from_str_radix(digits, 16).ok().filter(|_| well_formed)
        };
        let octets: Option<Vec<u8>> = text.split(':').map(octet).collect();
        octets
            .and_then(|octets| octets.try_into().ok())
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a MAC address such as 06:00:ac:10:00:02"))
    }
}

impl From<MacAddress> for String {
    fn from(address: MacAddress) -> Self {
        address.0.map(|octet| format!("{octet:02x}")).join(":")
    }
}

/// The vsock device, and the Unix socket that is its end on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vsock {
    pub guest_cid: u32,
    /// The VMM listens here, and connects to `<uds_path>_<port>` for the guest.
    pub uds_path: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub vsock_id: Option<String>,
}

/// A virtio-fs device, whose files a vhost-user back end such as virtiofsd serves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filesystem {
    pub fs_id: String,
    /// The name by which the guest mounts it.
    pub tag: String,
    /// The back end's socket.
    pub socket: String,
}

/// The virtio-rng device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entropy {
    pub rate_limiter: Option<RateLimiter>,
}

/// The virtio console and its ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConsoleConfig {
    pub ports: Vec<ConsolePort>,
}

/// A port of the virtio console. With neither `socket` nor `file`, only the VMM itself uses it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConsolePort {
    /// The port's name under `/dev/virtio-ports` in the guest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// The port is a terminal: `hvc0`, `hvc1` and so on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub console: bool,
    /// A Unix socket that the VMM listens on, for one client at a time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub socket: Option<String>,
    /// A file that the guest's output is appended to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub file: Option<String>,
}

/// Where the serial port's output goes, and how fast.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SerialConfig {
    /// Takes the serial port's output instead of standard output.
    pub serial_out_path: Option<String>,
    /// Output beyond this many bytes is dropped.
    pub rate_limiter: Option<TokenBucket>,
}

/// The device through which the guest gives memory back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Balloon {
    pub amount_mib: u32,
    pub deflate_on_oom: bool,
    #[serde(default)]
    pub stats_polling_interval_s: u16,
    /// Not supported.
    #[serde(default)]
    pub free_page_hinting: bool,
    #[serde(default)]
    pub free_page_reporting: bool,
}

/// Memory that can be added after boot, through virtio-mem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryHotplug {
    pub total_size_mib: u32,
    /// The guest can reach a slot only while one of its blocks is plugged.
    #[serde(default = "constant::<128>")]
    pub slot_size_mib: u32,
    #[serde(default = "constant::<2>")]
    pub block_size_mib: u32,
}

fn constant<const VALUE: u32>() -> u32 {
    VALUE
}

/// Which interfaces reach the metadata service, and at what address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MmdsConfig {
    #[serde(default)]
    pub version: MmdsVersion,
    pub network_interfaces: Vec<String>,
    pub ipv4_address: Option<Ipv4Addr>,
    /// Answer in plain text whatever the request accepts.
    #[serde(default)]
    pub imds_compat: bool,
}

/// Whether a guest needs a session token to read metadata: in `V2` it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MmdsVersion {
    #[default]
    V1,
    V2,
}

/// Limits on bytes and on operations. Either may be left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimiter {
    pub bandwidth: Option<TokenBucket>,
    pub ops: Option<TokenBucket>,
}

/// `size` tokens every `refill_time` milliseconds. A zero in either means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenBucket {
    pub size: u64,
    pub one_time_burst: Option<u64>,
    pub refill_time: u64,
}

/// A screen. Its keyboard is the one that every VM has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Display {
    /// A Unix socket on which the VMM serves VNC.
    #[serde(skip_serializing_if = "is_default")]
    pub vnc_socket: Option<String>,
    /// SeaBIOS's `vgabios-bochs-display.bin`, without which a BIOS cannot draw on the screen.
    #[serde(skip_serializing_if = "is_default")]
    pub video_bios_path: Option<String>,
    /// Adds a virtio tablet, which VNC clients move.
    #[serde(skip_serializing_if = "is_default")]
    pub tablet: bool,
}

/// A timer on PCI that acts when the guest stops reloading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Watchdog {
    pub action: WatchdogAction,
}

/// What a watchdog does to a guest that hangs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum WatchdogAction {
    /// Boots it afresh.
    #[default]
    Reset,
    /// Flushes the disks and ends the VM.
    PowerOff,
    /// Presses the power button, which a guest that is only partly stuck may obey.
    Shutdown,
}
