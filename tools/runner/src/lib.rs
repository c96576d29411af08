//! What the `husk` command does, as a library. It parses no arguments, touches no terminal and
//! installs no signal handler. Its messages go to the `log` crate.
//!
//! | To | Use |
//! | --- | --- |
//! | Describe a VM | [`plan::Plan`], made directly, by [`image::Image`], by [`kubevirt::plan`], or by [`clone::plan`] |
//! | Start it, and stay with it until it ends | [`run::PreparedVm`] |
//! | Find a running VM | [`registry`] |
//! | Keep its output and its exit status | [`record`] |
//! | Change its devices and its size | [`hotplug`], [`resize`] |
//! | Save it | [`save::Save`], [`export::Export`]; [`freeze`] for a copy of its disks |
//! | Move it to another host | [`migration`] |
//! | Stop it | [`shutdown::stop`] |
//!
//! The modules are declared in layers below. Each uses only those of earlier layers, and the
//! helpers use each other.

// Helpers that know nothing of a VM.
mod cache;
mod iso;
pub mod locate;
mod rootfs;
mod scratch;
mod sys;
pub mod text;
pub mod units;
mod unpack;

// Single parts of a VM: its discs, its processor, its agent, its name, its seed, its console, its
// shared folders and its network.
mod cdrom;
pub mod cpu_model;
pub mod credentials;
pub mod exec;
pub mod freeze;
pub mod network;
pub mod registry;
pub mod seed;
mod serial;
pub mod share;
mod tap;

// What is known of a VM, and the format of a snapshot.
pub mod facts;
pub mod record;
pub mod snapshot;

// What is built on that.
pub mod export;
mod guest;
mod inventory;
pub mod resize;

// The VM's files.
mod passed_fds;

// Its disks and its firmware.
pub mod disk;
pub mod firmware;

// Its move to another host.
pub mod migration;

// The VM as a whole: what the user asked for, what it has now, a save of it, and its end.
pub mod plan;
mod resources;
pub mod save;
pub mod shutdown;

// The ways to a plan, and changes to a running VM.
pub mod clone;
pub mod hotplug;
pub mod image;
pub mod kubevirt;

// From a plan to a VM, and staying with it.
mod machine;
mod start;
pub mod supervisor;

// All of it, in order.
pub mod run;
