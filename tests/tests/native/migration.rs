//! `husk migrate` and `husk run --incoming`.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use husk_tests::*;
use rustix::process::Signal;

use crate::churn::{await_full_check, await_rounds, rounds, run_churn};
use crate::clones::SUM;
use crate::saving::{api_of, vmm_of};

const SHELL: &str = "husk run --kernel $GUEST --append do=shell";
/// At the least bandwidth, this guest never finishes moving.
const BUSY: &str = "husk run --kernel $GUEST -m 64 --append do=rewrite:32";

/// Starts `line` as the target `name`, on the socket of the same name.
#[track_caller]
pub fn start_target(husk: &Husk, line: &str, name: &str) -> Process {
    let mut target = husk.spawn(&format!("{line} --name {name} --incoming unix:{name}.sock"));
    target.stderr.expect("is waiting");
    target
}

#[test]
fn a_guest_moves_200_times_while_it_writes_shared_and_copied_disks() {
    let (husk, netns) = (Husk::new(), Netns::new());
    husk.run("truncate -s 1M base.raw; head -c 16 /dev/urandom | od -x >key");
    let disks = "--disk shared.qcow2,create,size=1M --disk base.raw --disk size=1M";
    let line = format!("{} {disks}", run_churn(3));
    let mut source = husk.spawn(&format!("{line} --name vm0"));
    await_rounds(&source, 1);
    for number in 1..=200 {
        let address = match number % 4 {
            0 => format!("127.0.0.1:{} --migration-key key", 4000 + number),
            _ => "unix:socket".into(),
        };
        let target = netns.enter(|| {
            let target = husk.spawn(&format!("{line} --name vm{number} --incoming {address}"));
            husk.run(&format!("husk migrate --name vm{} {address}", number - 1));
            target
        });
        assert_eq!(source.exit_code(), 0);
        assert_contains(&source.stderr.finish(), "has moved to");
        source.stdout.finish();
        await_rounds(&target, 2);
        let step = rounds(&target)[0] - rounds(&source).last().unwrap();
        assert!(
            (1..=2).contains(&step),
            "move {number} skipped {step} rounds"
        );
        source = target;
    }
    await_full_check(&source);
    husk.run("husk stop --force; qemu-img check shared.qcow2");
    source.wait();
    husk.assert_nothing_is_left();
    assert_eq!(
        husk.run("ls -A"),
        "base.raw\nkey\nrun\nscratch\nshared.qcow2"
    );
}

#[test]
fn a_changed_vm_arrives_paused_as_it_was_and_can_be_saved_and_rebooted() {
    let husk = Husk::new();
    husk.run("mkdir a b; seq 300000 | head -c 1M >base.raw");
    let line = format!("{SHELL} -m 16G --max-memory 17G --max-cpus 2 --disk base.raw");
    let mut source = husk.spawn(&format!("{line},overlay=a/own.qcow2 --name source"));
    source.ask("block-write:0:0:100:1");
    husk.run("husk attach --disk size=1M --id extra");
    api_of(&husk, "source").put("/mmds", json!({"role": "web"}));
    let sum = source.ask(SUM);
    husk.run("husk pause");

    let mut target = start_target(
        &husk,
        &format!("{line},overlay=b/own.qcow2 --disk size=1M"),
        "b",
    );
    husk.run("husk migrate --name source unix:b.sock; rm -r a");
    let status = husk.json("husk status --json");
    assert_eq!(
        [&status["state"], &status["migration"]["phase"]],
        ["paused", "completed"]
    );
    assert!(status["disks"]["extra"].is_string(), "{status}");
    // Memory that the guest never touched is neither sent nor mapped.
    assert!(
        status["migration"]["transferred_bytes"].as_u64() < Some(16 << 20),
        "{status}"
    );
    assert!(vmm_of(&husk, "b").kib("VmPTE") < 2 << 10);
    assert_eq!(api_of(&husk, "b").get("/mmds"), json!({"role": "web"}));
    assert_contains(&husk.run("husk metrics"), "husk_migration");

    husk.run("husk resume; husk snapshot saved");
    assert_eq!(target.ask(SUM), sum);
    // A guest without a vsock driver must not be waited for, or its stock agent is never tried.
    husk.assert_exits("husk probe --ping", 3, "no agent is running");
    husk.run("husk reboot --force");
    target.stdout.expect("guest: ready");
    assert_eq!(target.ask(SUM), sum);
    husk.run("husk stop --force; qemu-img check b/own.qcow2");

    // A clone moves too, with its snapshot's memory and its own overlays.
    let mut clone = husk.spawn("husk run --name clone --from-snapshot saved");
    clone.ask("block-write:0:200:8:2");
    let sum = clone.ask(SUM);
    let mut target = start_target(&husk, "husk run --from-snapshot saved", "c");
    husk.run("husk migrate --name clone unix:c.sock");
    assert_eq!(target.ask(SUM), sum);
}

#[test]
fn a_clone_moves_with_the_disks_that_it_has_beyond_its_snapshot() {
    let husk = Husk::new();
    let mut first = husk.spawn(&format!("{SHELL} -m 16 --disk size=1M"));
    first.ask("date");
    husk.run("husk snapshot --stop saved; truncate -s 1M shared.raw");
    let line = "husk run --from-snapshot saved --disk shared.raw,write";
    let mut clone = husk.spawn(&format!("{line} --name clone"));
    clone.ask("date");
    husk.run("husk attach --disk size=1M --id extra");
    let sums = |run: &mut Process| [0, 1, 2].map(|it| run.ask(&format!("block-sum:{it}:0:64")));
    for disk in 0..3 {
        clone.ask(&format!("block-write:{disk}:0:64:{disk}"));
    }
    let written = sums(&mut clone);
    let mut target = start_target(&husk, &format!("{line} --disk size=1M"), "target");
    husk.run("husk migrate clone unix:target.sock");
    assert_eq!(sums(&mut target), written);
}

#[test]
fn a_guest_that_writes_faster_than_the_link_is_slowed_down_until_it_fits() {
    let husk = Husk::new();
    let line = BUSY.replace(":32", ":8");
    let mut source = husk.spawn(&format!("{line} --name source"));
    source.stdout.expect("rewrite: go");
    let events = api_of(&husk, "source").events();
    let mut target = start_target(&husk, &line, "target");
    husk.run("husk migrate --name source unix:target.sock --bandwidth 32M --max-downtime 50ms");
    target.stdout.expect("\n");
    let events = events.finish();
    let mut events = events.lines().map(|line| line.parse::<Value>().unwrap());
    let last = events.rfind(|event| event["event"] == "migration").unwrap();
    assert!(last["throttle_percent"].as_u64() > Some(0), "{last}");
}

#[test]
fn while_a_vm_moves_it_cannot_be_changed_and_every_way_out_leaves_it_running() {
    let husk = Husk::new();
    let mut source = husk.spawn(&format!("{BUSY} --name source --disk a,create,size=1M"));
    source.stdout.expect("rewrite: go");
    let api = api_of(&husk, "source");
    for way_out in ["cancel", "interrupt", "stop the target", "--timeout 1s"] {
        let mut target = start_target(&husk, &format!("{BUSY} --disk b,create,size=1M"), "target");
        assert_eq!(
            husk.json("husk status --json --name target")["state"],
            "incoming"
        );
        husk.run("husk probe --name target --pass-if-paused --ping");
        husk.assert_exits("husk probe --name target --running", 3, "not started");
        let flag = Some(way_out)
            .filter(|it| it.starts_with("--"))
            .unwrap_or_default();
        let mut migrate = husk.spawn(&format!(
            "husk migrate --name source unix:target.sock --bandwidth 1M {flag}"
        ));
        if flag.is_empty() {
            wait_until("the copy", || {
                api.request("GET", "/migration", Value::Null).json()["phase"] == "precopy"
            });
            for command in [
                "pause",
                "snapshot saved",
                "reboot -f",
                "attach --disk size=1M",
            ] {
                husk.assert_exits(
                    &format!("husk {command} --name source"),
                    1,
                    "being migrated",
                );
            }
            husk.run("husk probe --name source --running");
            assert_eq!(api.get("/health")["healthy"], true);
        }
        match way_out {
            "cancel" => _ = husk.run("husk migrate --name source --cancel"),
            "interrupt" => migrate.signal(Signal::INT),
            "stop the target" => _ = husk.run("husk stop --name target"),
            _ => _ = migrate.stderr.expect("has not finished in 1s"),
        }
        assert_eq!(
            (migrate.exit_code(), target.exit_code()),
            (1, 1),
            "{way_out}"
        );
        assert_contains(&migrate.stderr.finish(), "has not moved, and stays here");
        assert_eq!(husk.run("ls -A"), "a\nrun\nscratch", "{way_out}");
        let printed = source.stdout.text().len();
        wait_until("the guest", || source.stdout.text().len() > printed);
    }
    husk.assert_exits("husk migrate --cancel", 1, "no migration is under way");
    husk.assert_exits("husk migrate --rollback", 1, "no migration is unresolved");
}

#[test]
fn a_target_that_the_guest_would_notice_is_refused_and_keeps_its_files() {
    let husk = Husk::new();
    husk.run("seq 300000 | head -c 1M >base; cp base own; cp base stale; seq 2 300000 | head -c 1M >other");
    let mut source = husk.spawn(&format!("{SHELL} --name source -m 32 -d base -d own,write"));
    source.ask("block-write:1:1000:8:1");
    for (flags, complaint) in [
        (
            "-m 64 -d base -d own,write",
            "32 on the source, and 64 here",
        ),
        ("-m 32 -d base", "this side has none"),
        (
            "-m 32 -d other -d own,write",
            "is not the image that the source has",
        ),
        (
            "-m 32 -d base -d stale,write",
            "is not the file that the source writes",
        ),
    ] {
        let mut target = start_target(&husk, &format!("{SHELL} {flags}"), "target");
        husk.assert_exits("husk migrate --name source unix:target.sock", 1, complaint);
        assert_eq!(target.exit_code(), 1);
        assert_contains(&target.stderr.finish(), complaint);
        assert_eq!(source.ask("block-write:1:1000:8:2"), "ok");
    }
    husk.run("cmp base stale");

    let mut target = start_target(&husk, SHELL, "target");
    let mut later_release = UnixStream::connect(husk.path("target.sock")).unwrap();
    later_release.write_all(b"HUSKMIGR\x02\0\0\0").unwrap();
    target.stderr.expect("the stream has version 2");

    let mut job = husk.spawn(&format!("{SHELL} --name job -- true"));
    husk.await_running("job");
    husk.assert_exits("husk migrate --name job unix:none", 1, "runs a command");
    assert!(job.status().is_none());
}

#[test]
fn over_tcp_only_the_holder_of_the_key_is_heard() {
    let (husk, netns) = (Husk::new(), Netns::new());
    let mut source = husk.spawn(&format!("{SHELL} --name source"));
    source.ask("date");
    netns.enter(|| {
        let mut target = husk.spawn(&format!("{SHELL} --name target --incoming 127.0.0.1:0"));
        let address = target.stderr.line_after("is waiting for its VM on ");
        let key = target.stderr.line_after("HUSK_MIGRATION_KEY=");
        let _silent = TcpStream::connect(&address).unwrap();
        let mut plain = TcpStream::connect(&address).unwrap();
        plain.write_all(b"HUSKMIGR\x01\0\0\0").unwrap();

        let migrate = format!("husk migrate --name source {address}");
        husk.assert_exits(&migrate, 1, "TCP needs its key");
        husk.assert_exits(
            &format!("HUSK_MIGRATION_KEY=short {migrate}"),
            1,
            "32 random",
        );
        husk.assert_exits(
            &format!("HUSK_MIGRATION_KEY={key}0 {migrate}"),
            1,
            "another key",
        );
        husk.run(&format!("echo {key} | {migrate} --migration-key -"));
        target.ask("date");
        wait_until("the port to close", || {
            TcpStream::connect(&address).is_err()
        });
    });
}

#[test]
fn a_guest_keeps_the_processor_of_a_baseline_when_it_moves() {
    let husk = Husk::new();
    // The other host lacks bit 14 of the second word, which is MCA.
    husk.run(r#"husk cpu-baseline >this.json; husk cpu-baseline this.json this.json | cmp - this.json
        jq '.cpuid_modifiers[1].modifiers[0].bitmap |= .[:-15] + "0" + .[-14:]' this.json >other.json
        husk cpu-baseline this.json other.json >both.json"#);
    husk.assert_exits(&format!("{SHELL} --cpu-model v9"), 2, "x86-64-v2");
    let mut source = husk.spawn(&format!("{SHELL} --name source --cpu-model both.json"));
    source.ask("date");
    let mut target = start_target(&husk, SHELL, "target");
    husk.run("husk migrate --name source unix:target.sock");
    target.ask("date");
    let config = api_of(&husk, "target").get("/vm/config");
    assert_eq!(
        config["cpu-config"]["cpuid_modifiers"],
        husk.json("cat both.json")["cpuid_modifiers"]
    );
}

#[test]
fn the_thread_that_reads_the_stream_has_a_filter_of_its_own() {
    let husk = Husk::new();
    let _target = start_target(&husk, SHELL, "target");
    let vmm = vmm_of(&husk, "target");
    let filters = |thread: ProcessStatus| thread.field("Seccomp_filters").parse::<u32>().unwrap();
    wait_until("the job's filter", || {
        filters(vmm.thread("job")) == filters(vmm) + 1
    });
}
