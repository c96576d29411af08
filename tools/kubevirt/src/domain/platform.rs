//! The fields of `domain` that describe the board: its type, features and clocks. They are fixed.

use crate::field::{Field, Mapping};
use crate::machine::Firmware;

/// Accepts what KubeVirt fills in by default, and what describes Husk's machine anyway.
pub fn check(domain: &Mapping, firmware: Firmware) {
    let machine_type = domain.get("machine").object().get("type");
    if machine_type
        .text()
        .is_some_and(|name| !name.starts_with("pc-q35-"))
    {
        machine_type.one_of(&["q35"]);
    }
    check_features(&domain.get("features").object(), firmware);
    check_clock(&domain.get("clock").object());

    // Each disk has threads of its own in any case.
    domain.ignore(&["ioThreadsPolicy", "ioThreads"]);
    domain.get("rebootPolicy").one_of(&["Reboot"]);
    let why = "SMBIOS has only the UUID and the serial number";
    domain.unsupported(&["chassis"], why);
    domain.unsupported(&["launchSecurity"], "guest memory is not encrypted");
}

fn check_features(features: &Mapping, firmware: Firmware) {
    features.unsupported(&["hyperv", "hypervPassthrough"], "there is no Hyper-V mode");
    let kvm = features.get("kvm").object();
    kvm.unsupported(&["hidden"], "the guest can always tell that it is on KVM");
    for name in ["acpi", "apic", "pvspinlock"] {
        let field = features.get(name);
        let feature = field.object();
        // KVM always offers the guest this shortcut.
        feature.ignore(if name == "apic" {
            &["endOfInterrupt"]
        } else {
            &[]
        });
        require(&field, switch(&field, &feature, "enabled"), true);
    }
    let smm = features.get("smm");
    let has_smm = matches!(
        firmware,
        Firmware::Uefi {
            secure_boot: true,
            ..
        }
    );
    match (switch(&smm, &smm.object(), "enabled"), has_smm) {
        (Some(false), true) => {
            smm.refuse("cannot be off with Secure Boot, which efi has by default")
        }
        (Some(true), false) => smm.note("has no effect: the VM has SMM only with Secure Boot"),
        _ => {}
    }
}

fn check_clock(clock: &Mapping) {
    let why = "the guest's clock is UTC";
    clock.unsupported(&["timezone"], why);
    let offset = clock.get("utc").object().get("offsetSeconds");
    if *offset.value != 0 {
        offset.unsupported(why);
    }
    let timers = clock.get("timer").object();
    for (name, state) in [("kvm", true), ("hyperv", false)] {
        let field = timers.get(name);
        require(&field, switch(&field, &field.object(), "present"), state);
    }
    for (name, is_present, policies) in [
        ("pit", true, &["delay", "catchup", "discard"][..]),
        ("rtc", true, &["delay", "catchup"]),
        ("hpet", false, &["delay", "catchup", "merge", "discard"]),
    ] {
        let field = timers.get(name);
        let timer = field.object();
        if switch(&field, &timer, "present") == Some(!is_present) {
            let has = if is_present { "always" } else { "never" };
            field.note(format_args!("has no effect: the VM {has} has this timer"));
        }
        let policy = timer.get("tickPolicy");
        if policy.one_of(policies).is_some() && is_present {
            policy.note("has no effect: Linux keeps time by KVM's clock, and counts no ticks");
        }
        if name == "rtc" && timer.get("track").one_of(&["guest", "wall"]) == Some("guest") {
            timer
                .get("track")
                .note("has no effect: the RTC follows the host's clock");
        }
    }
}

/// Whether a feature is wanted, if it is named. Naming it turns it on, unless its `key` is false.
pub fn switch(field: &Field, feature: &Mapping, key: &'static str) -> Option<bool> {
    let wanted = feature.get(key).flag().unwrap_or(true);
    field.is_set().then_some(wanted)
}

/// Refuses a feature that is wanted in another state than the one that it always has.
pub fn require(field: &Field, wanted: Option<bool>, state: bool) {
    if wanted == Some(!state) {
        let always = if state { "on" } else { "off" };
        field.refuse(format_args!("is not supported: this is always {always}"));
    }
}
