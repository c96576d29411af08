//! Migrations in which the link or either side dies.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{fs, thread};

use husk_tests::*;
use rustix::process::Signal;

use crate::churn::{await_full_check, await_rounds, rounds, run_churn};
use crate::migration::start_target;
use crate::saving::vmm_of;

/// When a fault strikes. Moments chosen by the clock alone would seldom hit the hand-over, which
/// takes a few milliseconds, so each follows one of the target's replies.
#[derive(Debug)]
struct Moment {
    reply: &'static str,
    /// Whether the source still hears that reply.
    is_delivered: bool,
    delay: Duration,
}

/// Joins the source to the target until `moment`, then calls `strike` and cuts the link.
fn relay(source: &UnixStream, target: &UnixStream, moment: &Moment, strike: impl FnOnce()) {
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut { source }, &mut { target }));
        loop {
            let mut len = [0; 4];
            { target }.read_exact(&mut len).expect("a reply");
            let mut reply = vec![0; u32::from_le_bytes(len) as usize];
            { target }.read_exact(&mut reply).unwrap();
            let is_last = String::from_utf8_lossy(&reply).contains(moment.reply);
            if !is_last || moment.is_delivered {
                { source }.write_all(&[&len, &reply[..]].concat()).unwrap();
            }
            if is_last {
                break;
            }
        }
        thread::sleep(moment.delay);
        strike();
        for side in [source, target] {
            let _ = side.shutdown(Shutdown::Both);
        }
    });
}

/// The connection of `husk migrate`, which may have failed instead.
fn accept(link: &UnixListener) -> UnixStream {
    link.set_nonblocking(true).unwrap();
    wait_for("the source", || link.accept().ok()).0
}

/// The state of a VM once it no longer waits, or `None` once its `husk run` has ended.
fn settled_state(husk: &Husk, name: &str, run: &mut Process) -> Option<String> {
    wait_for("the VM to settle", || {
        if run.status().is_some() {
            run.stdout.finish();
            return Some(None);
        }
        let status: Value = husk
            .try_run(&format!("husk status --json --name {name}"))
            .stdout
            .parse()
            .ok()?;
        let phase = status["migration"]["phase"].as_str()?;
        let has_the_vm = match status["migration"]["direction"].as_str()? {
            "send" => ["failed", "unresolved"].contains(&phase),
            _ => phase == "completed",
        };
        has_the_vm.then(|| status["state"].as_str().map(String::from))
    })
}

#[test]
fn a_fault_at_any_moment_loses_no_flushed_write_and_leaves_at_most_one_copy() {
    let husk = Husk::new();
    let line = format!(
        "{} --disk shared,create,size=1M --disk size=1M",
        run_churn(2)
    );
    let link = UnixListener::bind(husk.path("link")).unwrap();
    let (mut survivor, mut outcomes) = (None, Vec::new());
    for (trial, dice) in random_bytes(16, 400).chunks(4).enumerate() {
        let (from, mut source) = survivor.take().unwrap_or_else(|| {
            let source = husk.spawn(&format!("{line} --name first{trial}"));
            await_rounds(&source, 1);
            (format!("first{trial}"), source)
        });
        let to = format!("vm{trial}");
        let mut target = start_target(&husk, &line, &to);
        let moment = Moment {
            reply: ["accepted", "synced", "loaded", "started"][usize::from(dice[0] % 4)],
            is_delivered: dice[1] % 3 != 0,
            delay: Duration::from_micros(u64::from(dice[2]).pow(2) / 8),
        };
        let victim = [None, Some(&from), Some(&to)][usize::from(dice[3] % 3)];
        eprintln!("trial {trial}: {victim:?} at {moment:?}");
        // By a descriptor, since the source may end by itself before it is hit.
        let pidfd = victim.map(|name| {
            let pid = rustix::process::Pid::from_raw(vmm_of(&husk, name).0 as i32).unwrap();
            rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).unwrap()
        });
        let mut migrate = husk.spawn(&format!("husk migrate --name {from} unix:link"));
        let far = UnixStream::connect(husk.path(&format!("{to}.sock"))).unwrap();
        relay(&accept(&link), &far, &moment, || {
            pidfd.map(|it| rustix::process::pidfd_send_signal(it, Signal::KILL));
        });
        migrate.wait();
        for (name, run) in [(&from, &mut source), (&to, &mut target)] {
            if victim == Some(name) {
                run.wait();
            }
        }

        let states = (
            settled_state(&husk, &from, &mut source),
            settled_state(&husk, &to, &mut target),
        );
        let roll_back = format!("husk migrate --name {from} --rollback");
        let stop_source = || husk.run(&format!("husk stop --force --name {from}"));
        let (outcome, keeps_source) = match (states.0.as_deref(), states.1.as_deref()) {
            (Some("running"), None) => ("stayed", Some(true)),
            (None, Some("running")) => ("moved", Some(false)),
            (None, None) => ("killed", None),
            (Some("paused"), Some("running")) => {
                migrate.stderr.expect("husk stop --force");
                husk.assert_exits(&roll_back, 1, "cannot take the VM back");
                husk.assert_exits(&format!("husk resume --name {from}"), 1, "may be running");
                stop_source();
                ("moved unheard", Some(false))
            }
            (Some("paused"), None) => match husk.try_run(&roll_back) {
                output if output.code == 0 => ("rolled back", Some(true)),
                output => {
                    assert_contains(&output.stderr, "has been written since");
                    stop_source();
                    ("killed", None)
                }
            },
            states => panic!("the source and the target are {states:?}"),
        };
        assert!(
            victim.is_some() || keeps_source.is_some(),
            "a cut link ended the VM"
        );
        outcomes.push(outcome);

        // Two copies would have printed the same round.
        let (before, after) = (rounds(&source), rounds(&target));
        match outcome {
            "stayed" => assert!(after.is_empty()),
            // The dead target may have reported a round whose writes were the source's.
            "rolled back" => assert!(after.len() <= 1, "{after:?}"),
            _ => assert!(after.first().is_none_or(|it| Some(it) > before.last())),
        }
        let last = *after.last().or(before.last()).unwrap();
        let block = &fs::read(husk.path("shared")).unwrap()[last as usize % 256 * 4096..];
        assert!(u64::from_le_bytes(block[..8].try_into().unwrap()) >= last);
        survivor = keeps_source.map(|it| if it { (from, source) } else { (to, target) });
        match &survivor {
            Some((_, run)) if trial % 10 == 0 => await_full_check(run),
            Some((_, run)) => await_rounds(run, 2),
            None => fs::remove_file(husk.path("shared")).unwrap(),
        }
    }
    for outcome in ["stayed", "moved", "killed", "moved unheard"] {
        assert!(outcomes.contains(&outcome), "no trial ended as {outcome}");
    }
}

#[test]
fn a_source_that_never_hears_of_a_dead_target_is_rolled_back() {
    let husk = Husk::new();
    let line = format!("{} --disk shared,create,size=1M", run_churn(1));
    let source = husk.spawn(&format!("{line} --name source"));
    await_rounds(&source, 1);
    let mut target = start_target(&husk, &line, "target");
    let link = UnixListener::bind(husk.path("link")).unwrap();
    let mut migrate = husk.spawn("husk migrate --name source unix:link");
    let (near, far) = (
        accept(&link),
        UnixStream::connect(husk.path("target.sock")).unwrap(),
    );
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &far, &mut &near));
        // The word to start is the source's last, and is sent by itself.
        let mut chunk = vec![0; 1 << 20];
        while let len @ 1.. = (&near).read(&mut chunk).unwrap()
            && chunk[..len] != *b"\x06\0\0\0\x65start"
        {
            (&far).write_all(&chunk[..len]).unwrap();
        }
        near.shutdown(Shutdown::Both).unwrap();
        far.shutdown(Shutdown::Both).unwrap();
    });
    assert_eq!((migrate.exit_code(), target.exit_code()), (1, 1));
    migrate.stderr.expect("husk migrate --rollback");
    assert_contains(&husk.run("husk status"), "unresolved");
    husk.run("husk probe --pass-if-paused --ping; husk migrate --rollback");
    await_full_check(&source);
}
