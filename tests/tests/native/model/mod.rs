//! Plays random operations against a guest that checks its disks against its memory, while
//! processes are killed and the host's disk fills up.
//!
//! The rule is that an operation which reports success is whole, one that fails has lost nothing,
//! and nothing is left behind. The seed fixes the choices, but not where in a command a kill lands.
//! `tools/dev model` runs it for longer.

mod guest;
mod trouble;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use husk_tests::*;
use rustix::process::Signal;

use guest::{FULL_CHECK, Guest, PerDisk};
use trouble::{Dice, HostDisk, Trouble, Victim};

/// The first disk outlives the VM, and changes hands in a migration. The second is a throw-away
/// overlay, which a migration copies.
const BOOT: &str = "husk run --kernel $GUEST --append do=journal:2 -m 16 --max-cpus 4 \
                    --disk scratch/kept.qcow2,write --disk base.raw";
const CLONE: &str = "husk run --from-snapshot scratch/parent";
const FIRST_SECTORS: u64 = 8192;
const MAX_VCPUS: u64 = 4;
const MAX_ADDED_DISKS: usize = 3;
/// A VMM with every device that it can get here has about half as many.
const MAX_DESCRIPTORS: usize = 200;
/// How long a command is taken to last until it has been timed.
const FIRST_GUESS: Duration = Duration::from_millis(50);
const OWN: [Victim; 2] = [Victim::Run, Victim::Vmm];
const TARGET: [Victim; 2] = [Victim::TargetRun, Victim::TargetVmm];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Operation {
    Pause,
    Resume,
    Reset,
    Attach,
    Detach,
    GrowDisk,
    AddVcpu,
    Snapshot,
    Clone,
    Migrate,
}

/// What the VM should be like.
#[derive(Clone, Debug)]
struct Model {
    is_paused: bool,
    is_clone: bool,
    vcpus: u64,
    sectors: PerDisk,
    /// The attached disks that came with its snapshot, and those that were attached since.
    inherited: Vec<String>,
    added: Vec<String>,
}

/// What the snapshot in `scratch/saved` should hold.
struct Saved {
    model: Model,
    /// The guest had got at least this far.
    entries: PerDisk,
}

struct World {
    guest: Guest,
    model: Model,
    saved: Option<Saved>,
    /// The newest entry and the size that `kept.qcow2` is known to have.
    kept: (u64, u64),
    /// A paused VM with such writes cannot be saved or moved until it has been resumed.
    may_have_failed_writes: bool,
    dice: Dice,
    usual_times: BTreeMap<Operation, Duration>,
    /// How often each thing has happened.
    counts: BTreeMap<String, u64>,
    disk: HostDisk,
    husk: Husk,
}

#[test]
fn operations_are_whole_or_lose_nothing_in_any_order() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (seed, steps) = (
        setting("HUSK_MODEL_SEED", 1),
        setting("HUSK_MODEL_STEPS", 150),
    );
    let mut world = World::new(seed);
    for step in 1..=steps {
        eprint!("seed {seed}, step {step}: ");
        world.step(step);
    }
    world.finish();
}

impl Model {
    fn booted(kept_sectors: u64) -> Self {
        Self {
            is_paused: false,
            is_clone: false,
            vcpus: 1,
            sectors: [kept_sectors, FIRST_SECTORS],
            inherited: Vec::new(),
            added: Vec::new(),
        }
    }

    fn allows(&self, operation: Operation) -> bool {
        match operation {
            Operation::Pause | Operation::Reset => !self.is_paused,
            Operation::Resume => self.is_paused,
            Operation::Attach => self.inherited.len() + self.added.len() < MAX_ADDED_DISKS,
            Operation::Detach => !self.added.is_empty(),
            Operation::AddVcpu => !self.is_paused && self.vcpus < MAX_VCPUS,
            _ => true,
        }
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let husk = Husk::new();
        let disk = HostDisk::mount(husk.path("scratch"));
        husk.run("truncate -s 4M base.raw; qemu-img create -f qcow2 scratch/kept.qcow2 4M");
        Self {
            guest: Guest::start(&husk, "a", BOOT, [0; 2]),
            model: Model::booted(FIRST_SECTORS),
            saved: None,
            kept: (0, FIRST_SECTORS),
            may_have_failed_writes: false,
            dice: Dice(seed),
            usual_times: BTreeMap::new(),
            counts: BTreeMap::new(),
            disk,
            husk,
        }
    }

    fn step(&mut self, number: u64) {
        use Operation::*;
        let mut choices = vec![Pause, Resume, Resume, Resume, Reset, Attach, Detach];
        choices.extend([
            GrowDisk, AddVcpu, Snapshot, Snapshot, Migrate, Migrate, Migrate,
        ]);
        choices.extend(self.saved.as_ref().map(|_| Clone));
        choices.retain(|operation| self.model.allows(*operation));
        let operation = self.dice.pick(&choices);
        let victims = match operation {
            Migrate => [&OWN[..], &TARGET, &[Victim::Command]].concat(),
            Snapshot => [&OWN[..], &[Victim::Command; 2]].concat(),
            _ => OWN.into(),
        };
        let usual_time = *self.usual_times.get(&operation).unwrap_or(&FIRST_GUESS);
        let trouble = match operation {
            Clone => Trouble::None,
            _ => Trouble::choose(&mut self.dice, &victims, usual_time),
        };
        eprintln!("{operation:?} with {trouble:?} on {:?}", self.model);
        match operation {
            Snapshot => self.snapshot(trouble),
            Clone => self.start_clone(),
            Migrate => self.migrate(trouble),
            _ => self.change(operation, trouble, number),
        }
        if self.guest.has_ended() {
            self.boot_again();
        }
        if let Trouble::FullDisk(_) = trouble {
            self.resume_after_a_full_disk();
        }
        self.check();
    }

    /// Runs `husk WORDS` on the VM, and tells whether it succeeded. Without trouble it must.
    fn attempt(
        &mut self,
        operation: Operation,
        words: &str,
        trouble: Trouble,
        mut target: Option<&mut Guest>,
    ) -> bool {
        if let Trouble::FullDisk(free_kib) = trouble {
            self.disk.leave_free(free_kib);
        }
        let (start, name) = (Instant::now(), self.guest.name);
        let mut command = self.husk.spawn(&format!("husk {words} --name {name}"));
        if let Trouble::Kill(victim, delay) = trouble {
            std::thread::sleep(delay);
            let guest = match &mut target {
                Some(target) if TARGET.contains(&victim) => target,
                _ => &mut self.guest,
            };
            match victim {
                Victim::Command => command.signal(Signal::KILL),
                Victim::Run | Victim::TargetRun => guest.run.signal(Signal::KILL),
                Victim::Vmm | Victim::TargetVmm => guest.vmm.signal(Signal::KILL),
            }
            if victim != Victim::Command {
                guest.await_end();
            }
        }
        let (status, errors) = (command.wait(), command.stderr.finish());
        eprint!("{errors}");
        let is_explained = match trouble {
            Trouble::None => false,
            Trouble::Kill(Victim::Command, _) => status.code().is_none(),
            _ => status.code() == Some(1),
        };
        let must_resume = self.may_have_failed_writes && errors.contains("resume first");
        assert!(
            status.success() || is_explained || must_resume,
            "{words}: {status}"
        );
        match trouble {
            Trouble::None => _ = self.usual_times.insert(operation, start.elapsed()),
            Trouble::FullDisk(_) => self.disk.make_room(),
            Trouble::Kill(..) => {}
        }
        let outcome = if status.success() { "done" } else { "failed" };
        self.count(&format!("{operation:?} {outcome}"));
        status.success()
    }

    fn change(&mut self, operation: Operation, trouble: Trouble, number: u64) {
        let (mut after, disk) = (self.model.clone(), self.dice.roll(2) as usize);
        let words = match operation {
            Operation::Pause | Operation::Resume => {
                after.is_paused = operation == Operation::Pause;
                format!("{operation:?}").to_lowercase()
            }
            Operation::Attach => {
                after.added.push(format!("added{number}"));
                format!("attach --disk size=1M --id added{number}")
            }
            // This guest never gives a device up.
            Operation::Detach => format!("detach --force --timeout 0 {}", after.added.remove(0)),
            Operation::GrowDisk => {
                after.sectors[disk] += 128;
                format!("resize --disk disk{disk}={}K", after.sectors[disk] / 2)
            }
            Operation::AddVcpu => {
                after.vcpus += 1;
                format!("resize --cpus {}", after.vcpus)
            }
            _ => "reboot --force".into(),
        };
        self.guest.follow();
        let boots = self.guest.boots;
        if !self.attempt(operation, &words, trouble, None) {
            return;
        }
        self.model = after;
        if operation == Operation::Reset && !trouble.kills(&OWN) {
            // The full disk may have paused the VM, and a reset leaves it so.
            if let Trouble::FullDisk(_) = trouble {
                self.resume_after_a_full_disk();
            }
            wait_until("the reboot", || {
                self.guest.follow();
                self.guest.boots > boots
            });
            assert_eq!(self.guest.sectors, self.model.sectors);
        }
    }

    fn snapshot(&mut self, trouble: Trouble) {
        let state_file = self.husk.path("scratch/saved/state");
        let inode = || fs::metadata(&state_file).map(|it| it.ino()).ok();
        let (before, entries) = (inode(), self.guest.entries);
        let is_done = self.attempt(Operation::Snapshot, "snapshot scratch/saved", trouble, None);
        let is_replaced = inode() != before;
        // A command that is killed may have done all but say so.
        assert!(is_replaced == is_done || is_replaced && trouble.kills(&[Victim::Command]));
        assert!(inode().is_some() || before.is_none(), "a snapshot is lost");
        if is_replaced {
            let model = self.model.clone();
            self.saved = Some(Saved { model, entries });
        }
        if is_done {
            let mut others = self.disk.names();
            others.retain(|name| !["kept.qcow2", "saved", "parent"].contains(&&**name));
            assert!(others.is_empty(), "{others:?} is left behind");
        }
        wait_until("the end of the hold", || {
            let is_busy = |jobs: Value| jobs != json!([]);
            self.guest.try_get("/vm/hold").is_none()
                && !self.guest.try_get("/jobs").is_some_and(is_busy)
        });
    }

    /// Checks the snapshot by running it. Half of the time, the clone then takes the VM's place.
    fn start_clone(&mut self) {
        let Saved { mut model, entries } = self.saved.take().unwrap();
        let (name, is_adopted) = (self.other_name(), self.dice.roll(2) == 0);
        self.count("Clone done");
        if is_adopted {
            self.stop();
            self.husk.run("cd scratch; rm -rf parent; mv saved parent");
            self.guest = Guest::start(&self.husk, name, CLONE, entries);
            self.guest.await_rounds(FULL_CHECK);
            model.inherited.append(&mut model.added);
            (model.is_paused, model.is_clone) = (false, true);
            self.model = model;
        } else {
            let line = "husk run --from-snapshot scratch/saved";
            let mut clone = Guest::start(&self.husk, name, line, entries);
            clone.await_rounds(FULL_CHECK);
            self.husk.run(&format!("husk stop --force {name}"));
            clone.await_end();
            self.saved = Some(Saved { model, entries });
        }
    }

    fn migrate(&mut self, trouble: Trouble) {
        let line = format!(
            "{}{} --incoming unix:socket",
            if self.model.is_clone { CLONE } else { BOOT },
            " --disk size=1M".repeat(self.model.added.len()),
        );
        let mut target = Guest::start(&self.husk, self.other_name(), &line, [0; 2]);
        self.guest.follow();
        target.entries = self.guest.entries;
        let words = "migrate unix:socket --max-downtime 10s";
        let is_done = self.attempt(Operation::Migrate, words, trouble, Some(&mut target));

        // A migration outlives its command, so what happened has to be found out.
        let phase = |guest: &Guest| Some(guest.try_get("/migration")?["phase"].clone());
        let has_arrived = wait_for("the outcome", || match phase(&target) {
            _ if target.has_ended() => Some(false),
            Some(phase) if phase == "completed" => Some(true),
            Some(phase) if phase == "waiting" => {
                // This fails if the source was heard after all, and the VM has just arrived.
                let cancel = format!("husk migrate --cancel --name {}", target.name);
                self.husk.try_run(&cancel);
                None
            }
            _ => None,
        });
        assert!(has_arrived || !is_done || trouble.kills(&TARGET));
        if has_arrived {
            let may_be_unheard = trouble.kills(&[Victim::Command, Victim::Run, Victim::Vmm]);
            assert!(is_done || may_be_unheard);
            self.guest.await_end();
            self.note_kept();
            target.entries = self.guest.entries;
            self.guest = target;
            return;
        }
        target.await_end();
        wait_until("the source to give up", || {
            self.guest.has_ended() || self.is_idle()
        });
        if phase(&self.guest).is_some_and(|phase| phase == "unresolved") {
            assert!(trouble.kills(&TARGET));
            self.count("Migrate unresolved");
            let rollback = format!("husk migrate --rollback --name {}", self.guest.name);
            let output = self.husk.try_run(&rollback);
            if output.code != 0 {
                assert_contains(&output.stderr, "has been written since");
                self.stop();
            }
        }
        if self.guest.has_ended() {
            assert!(trouble.kills(&[OWN, TARGET].concat()), "the VM is lost");
            if !self.model.is_clone {
                self.kept.0 = self.kept.0.max(target.entries[0]);
            }
        }
    }

    /// Whether the VMM runs on, with no job. One that has sent its VM away is ending.
    fn is_idle(&self) -> bool {
        let has_left = |it: Value| it["direction"] == "send" && it["phase"] == "completed";
        self.guest.try_get("/jobs") == Some(json!([]))
            && !self.guest.try_get("/migration").is_some_and(has_left)
            && self.guest.try_get("/").is_some()
    }

    /// The VM may be about to pause itself. A pause waits for the writes in flight, so after that
    /// no more can fail.
    fn resume_after_a_full_disk(&mut self) {
        self.may_have_failed_writes = self.model.is_paused;
        if self.model.is_paused {
            return;
        }
        if self.guest.api.get("/")["state"] == "Paused" {
            self.count("paused by a full disk");
        }
        for state in ["Paused", "Resumed"] {
            self.guest.api.patch("/vm", json!({"state": state}));
        }
    }

    /// After a kill, the same command line starts the VM again, with all that it had flushed.
    fn boot_again(&mut self) {
        self.guest.await_end();
        self.note_kept();
        self.count("booted again");
        let (entry, sectors) = self.kept;
        self.guest = Guest::start(&self.husk, self.guest.name, BOOT, [entry, 0]);
        self.guest.follow();
        // A disk may have grown just before the kill, with no time left to say so.
        assert!(self.guest.sectors[0] >= sectors, "the disk has shrunk");
        self.model = Model::booted(self.guest.sectors[0]);
    }

    fn stop(&mut self) {
        (self.husk).run(&format!("husk stop --force {}", self.guest.name));
        self.guest.await_end();
        self.note_kept();
    }

    fn note_kept(&mut self) {
        if !self.model.is_clone {
            let entry = self.kept.0.max(self.guest.entries[0]);
            self.kept = (entry, self.model.sectors[0]);
        }
    }

    fn check(&mut self) {
        if !self.model.is_paused {
            self.may_have_failed_writes = false;
            self.guest.await_rounds(2);
        }
        let (model, api) = (&self.model, &self.guest.api);
        let state = if model.is_paused { "Paused" } else { "Running" };
        assert_eq!(api.get("/")["state"], state);
        let config = api.get("/vm/config");
        assert_eq!(config["machine-config"]["vcpu_count"], model.vcpus);
        let drives = config["drives"].as_array().unwrap();
        let ids = Vec::from_iter(
            drives[2..]
                .iter()
                .map(|it| it["drive_id"].as_str().unwrap()),
        );
        assert_eq!(ids, [&model.inherited[..], &model.added].concat());
        for process in [self.guest.vmm, ProcessStatus(self.guest.run.id())] {
            let open = process.list("fd").len();
            assert!(open < MAX_DESCRIPTORS, "{open} descriptors are open");
        }
    }

    fn finish(mut self) {
        self.stop();
        // What a killed `husk run` leaves is removed by the next of its name.
        for name in ["a", "b"] {
            self.guest = Guest::start(&self.husk, name, BOOT, [self.kept.0, 0]);
            self.guest.await_rounds(FULL_CHECK);
            self.husk.run("husk snapshot --stop scratch/saved");
            self.guest.await_end();
        }
        // Status 3 means that clusters have leaked, which a kill may cause and which harms no data.
        (self.husk).run("cd scratch; qemu-img check kept.qcow2 || [ $? = 3 ]");
        (self.husk).run("cd scratch; rm -rf kept.qcow2 saved parent");
        self.husk.assert_nothing_is_left();
        // Files without a name count here, so this finds any process that is left with one.
        wait_until("the disk to be empty", || self.disk.used_kib() == 0);
        eprintln!("{:#?}", self.counts);
    }

    fn other_name(&self) -> &'static str {
        if self.guest.name == "a" { "b" } else { "a" }
    }

    fn count(&mut self, event: &str) {
        *self.counts.entry(event.into()).or_default() += 1;
    }
}
