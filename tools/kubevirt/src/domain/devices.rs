//! `domain.devices`, apart from disks, shares and interfaces.

use spec::{Balloon, WatchdogAction};

use super::Domain;
use super::platform::{require, switch};
use crate::context::{Context, NO_PAGE_REPORTING_ANNOTATION};
use crate::field::{Field, Mapping};
use crate::machine::{Devices, MachineVersion};

pub fn read(devices: &Mapping, domain: &Domain, context: &Context) -> Devices {
    check_absent(devices);
    // The VM always has vsock, and its few free PCI slots cost too little to be worth turning off.
    devices.ignore(&["autoattachVSOCK", "disableHotplug"]);
    let display = devices.get("autoattachGraphicsDevice").flag();
    let display = display.unwrap_or(context.version != MachineVersion::V1);
    let video = devices.get("video").object().get("type");
    if !matches!(video.text(), None | Some("vga" | "bochs")) {
        video.note("the guest gets a standard VGA frame buffer instead");
    }
    let console = devices.get("autoattachSerialConsole");
    let has_console = console.flag() != Some(false);
    if !has_console {
        console.note("the guest still has its serial port, which is left out of the pod's log");
    }
    Devices {
        rng: devices.get("rng").marker(),
        display,
        tablet: read_inputs(devices, display),
        balloon: read_balloon(&devices.get("autoattachMemBalloon"), domain, context),
        watchdog: read_watchdog(&devices.get("watchdog")),
        logs_console: devices.get("logSerialConsole").flag() != Some(false) && has_console,
    }
}

fn check_absent(devices: &Mapping) {
    let why = "host devices cannot be passed through";
    devices.unsupported(&["gpus", "hostDevices"], why);
    let absent = ["clientPassthrough", "downwardMetrics", "sound"];
    devices.unsupported(&absent, "Husk has no such device");
    devices
        .get("useVirtioTransitional")
        .note_if_asked("the devices are virtio 1.0 only, which needs Linux 4.0 or later");
    let field = devices.get("tpm");
    let tpm = field.object();
    tpm.ignore(&["persistent"]);
    require(&field, switch(&field, &tpm, "enabled"), false);
    for device in devices.get("panicDevices").items() {
        device.object().get("model").one_of(&["pvpanic"]);
    }
}

/// Tells whether the VM has a tablet.
fn read_inputs(devices: &Mapping, has_display: bool) -> bool {
    let (automatic, list) = (devices.get("autoattachInputDevice"), devices.get("inputs"));
    for item in list.items() {
        let input = item.object();
        input.get("name").text();
        input.get("type").one_of(&["tablet"]);
        // USB is KubeVirt's default.
        if input.get("bus").one_of(&["virtio", "usb"]) != Some("virtio") && has_display {
            input
                .get("bus")
                .note("the tablet is on virtio instead of USB");
        }
    }
    if !has_display {
        for field in [&automatic, &list] {
            field.note_if_asked("has no effect: the VM has no screen");
        }
    }
    (automatic.is_true() || list.asks()) && has_display
}

fn read_balloon(field: &Field, domain: &Domain, context: &Context) -> Option<Balloon> {
    let is_wanted = field.flag() != Some(false);
    if context.version == MachineVersion::V1 {
        field.note_if_asked("has no effect in machine version 1");
        return None;
    }
    if domain.config.huge_pages.hugetlb_mib().is_some() {
        field.note_if_asked("has no effect: a balloon cannot free parts of huge pages");
        return None;
    }
    is_wanted.then_some(Balloon {
        amount_mib: 0,
        deflate_on_oom: false,
        stats_polling_interval_s: 0,
        free_page_hinting: false,
        // A page that was given back costs a fault when it is used again. As in KubeVirt, a VM with
        // dedicated CPUs is spared that.
        free_page_reporting: domain.cpu_pinning.is_none()
            && !context.is_true(NO_PAGE_REPORTING_ANNOTATION),
    })
}

fn read_watchdog(field: &Field) -> Option<WatchdogAction> {
    let watchdog = field.object();
    watchdog.get("name").text();
    watchdog.unsupported(&["diag288"], "it is for s390x; use i6300esb");
    let action = watchdog.get("i6300esb").object().get("action");
    let action = match action.one_of(&["reset", "poweroff", "shutdown"]) {
        Some("poweroff") => WatchdogAction::PowerOff,
        Some("shutdown") => WatchdogAction::Shutdown,
        _ => WatchdogAction::Reset,
    };
    field.is_set().then_some(action)
}
